"""The mathematics of the weights: w(v, l) = max(0, cos(E[v], E[l]) - tau).

This is the PyTorch route, which also prepares tables and gives the gradients. The native kernels
each compute the same from the embeddings.
"""

import ctypes
import functools
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from semkernel._utils.tensors import (
    columns_of,
    numbered_blocks,
    rounds_float32_products,
    row_blocks,
    signature_of,
    unit_stride,
    widest_float,
)
from semkernel.backends.base import Lookup, ScaledWeights
from semkernel.ops import validation

# For each temporary while preparing: 4 MB, so that the table is the largest thing held.
_BLOCK_ELEMENTS = 1 << 20
# Rows of the head that stay in a CPU's cache from their product to their norms. With 256, MKL takes
# a path that is half as fast.
_ROWS_IN_CACHE = 1024
# Some CPUs' products and norms add their terms one after another, which over 8,192 dimensions moves
# a cosine by 1e-6. In slices of this many, the error stays near 1e-7.
_TERMS_IN_A_SUM = 1024


class CosineWeights(NamedTuple):
    """The fused form's weights, computed at each call for the tokens that vote."""

    embeddings: Tensor  # [V, d]
    tau: float

    @classmethod
    def of(cls, embeddings: Tensor, tau: float) -> "CosineWeights":
        """Puts the embeddings and tau in the form that backends take."""
        return cls(unit_stride(embeddings), round_to_float32(tau))

    def check(self, label_ids: Tensor) -> None:
        """Raises unless the kernels can read the embeddings. No value is looked at."""
        validation.check_embeddings(self.embeddings)
        validation.check_label_matrix(label_ids, self.embeddings.device)
        validation.checked_tau(self.tau)

    def check_values(self, label_ids: Tensor) -> None:
        """Raises if a value is invalid. It reads all embeddings, and so would synchronise a GPU."""
        for tokens, rows in numbered_blocks(self.embeddings, 1, _BLOCK_ELEMENTS):
            norms = rows.to(widest_float(rows.device)).norm(dim=1)
            if (outside := tokens[(norms != 0) & ~(norms.log10().abs() <= 15)]).numel():
                _refuse(self.embeddings, int(outside[0]))

    @property
    def vocab(self) -> int:
        return self.embeddings.shape[0]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.embeddings,)

    def signature(self) -> Hashable:
        return signature_of(self.embeddings), self.tau

    def addresses(self) -> tuple[int, ...]:
        return 0, 0, 0, self.embeddings.data_ptr(), self.embeddings.stride()[0]

    def lookup(self, label_ids: Tensor) -> Lookup:
        embeddings, labels = self.embeddings, directions(self.embeddings[label_ids])

        def of_tokens(tokens: Tensor) -> ScaledWeights:
            blocks = row_blocks(tokens.flatten(), embeddings.shape[1] + label_ids.numel())
            parts = [cosine_weights(embeddings[t], t, labels, label_ids, self.tau) for t in blocks]
            return scaled_by_peak(torch.cat(parts).unflatten(0, tokens.shape))

        return of_tokens


def directions(rows: Tensor) -> Tensor:
    """Unit vectors; zero rows stay zero. Float64 is out of reach of TF32 and of autocast."""
    rows = rows.to(widest_float(rows.device))
    norms = rows.norm(dim=-1, keepdim=True)
    return rows / norms.where(norms > 0, torch.inf)


def cosine_weights(
    rows: Tensor, tokens: Tensor, label_directions: Tensor, label_ids: Tensor, tau: float
) -> Tensor:
    """w(v, l) as `[N, L]`, for N `tokens` whose embeddings are `rows`."""
    cosines = directions(rows) @ label_directions.flatten(0, 1).T
    # Exactly 1, so that rounding cannot take an own token's vote away when tau is near 1.
    cosines = cosines.masked_fill(tokens[:, None] == label_ids.flatten(), 1.0)
    return (cosines.unflatten(1, label_ids.shape).amax(-1) - tau).relu()


def scaled_by_peak(weights: Tensor) -> ScaledWeights:
    """Takes each token's largest weight out of its weights."""
    peak = weights.detach().amax(-1, keepdim=True)
    return ScaledWeights(peak.squeeze(-1).log(), weights / peak.where(peak > 0, 1.0))


def round_to_float32(value: float) -> float:
    """Rounds tau as the GPU kernels hold it, since every route must subtract the same number."""
    return ctypes.c_float(value).value


def cosines_with(
    embeddings: Tensor, targets: Tensor, width: int = 0, centre: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yields every row's cosines `[rows, N]` with N unit vectors, in float32, a block at a time.

    This costs about one product with the head: a row's norm is taken while the row is in the cache,
    and no normalised copy is made. A zero row gets 0, and one that is not finite gets NaN.

    Args:
        width: of the caller's own temporaries for a row, if they are wider.
        centre: is taken off each row that is not zero.
    """
    device, n_targets = embeddings.device, len(targets)
    dtype = widest_float(device) if rounds_float32_products(device.type) else torch.float32
    columns = (targets if centre is None else torch.cat([targets, centre[None]])).to(dtype).T
    slices = columns.split(_TERMS_IN_A_SUM)
    step, start = _ROWS_IN_CACHE * (1 if embeddings.is_cpu else 8), 0
    for block in embeddings.split(step * max(1, _BLOCK_ELEMENTS // step // max(width, n_targets))):
        dots, norms = columns.new_zeros(len(block), columns.shape[1]), columns.new_zeros(len(block))
        parts = (each.split(step) for each in (block, dots, norms))
        for rows, own_dots, own_norms in zip(*parts, strict=True):
            for left, right in zip(rows.to(dtype).split(_TERMS_IN_A_SUM, 1), slices, strict=True):
                own_dots.addmm_(left, right)
                own_norms += torch.linalg.vector_norm(left, dim=1) ** 2
        norms.sqrt_()
        if centre is not None:  # |e - c|² = |e|² - 2 e·c + |c|², and (e - c)·t = e·t - c·t
            of_centre = columns[:, -1] @ columns
            squares = (norms**2 - 2 * dots[:, -1] + of_centre[-1]).clamp(min=0)
            dots, norms = dots[:, :-1] - of_centre[:-1], squares.sqrt() * (norms != 0)
        yield slice(start, start := start + len(block)), dots.div_(_divisors(norms)).float()


def _divisors(norms: Tensor) -> Tensor:
    """Makes a zero row's quotients 0, and an infinite row's NaN."""
    return norms.where(norms != 0, torch.inf).where(norms != torch.inf, torch.nan)[:, None]


def blocks_from_embeddings(embeddings: Tensor, label_ids: Tensor, tau: float) -> Iterator[Tensor]:
    """The `[V, L]` weights, some rows at a time, for `WeightTable.pack`."""
    tokens, places = label_ids.unique(return_inverse=True)  # short labels repeat an id
    own, tau = tokens.tolist(), round_to_float32(tau)
    for rows, cosines in cosines_with(embeddings, directions(embeddings[tokens]), places.numel()):
        if cosines.sum().isnan():
            _refuse(embeddings, rows.start + int(cosines.isnan().any(1).nonzero()[0]))
        # Exactly 1, so that rounding cannot take an own token's vote away when tau is near 1.
        inside = slice(bisect_left(own, rows.start), bisect_left(own, rows.stop))
        cosines[:, inside][tokens[inside] - rows.start, range(inside.stop - inside.start)] = 1
        nearest = functools.reduce(torch.maximum, (columns_of(cosines, x) for x in places.T))
        yield nearest.clamp_(tau, 1).sub_(tau)


def _refuse(embeddings: Tensor, token: int) -> NoReturn:
    rule = "of a norm from 1e-15 to 1e15" if embeddings[token].isfinite().all() else "finite"
    raise ValueError(f"output_embeddings must be {rule}, but row {token} is not")


def blocks_from_weights(weights: Tensor) -> Iterator[Tensor]:
    """Yields a user's own `[V, L]` table some rows at a time, and checks them on the way."""
    for block in row_blocks(weights, weights.shape[1], _BLOCK_ELEMENTS):
        block = block if block.dtype == torch.float64 else block.float()
        least, most = block.aminmax()
        if not (least >= 0 and most < torch.inf):
            invalid = ~(block.isfinite() & (block >= 0))
            raise ValueError(f"weights must be finite and non-negative, got {block[invalid][0]}")
        yield block
