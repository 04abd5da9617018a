"""The mathematics of the weights: w(v, l) = max(0, cos(E[v], E[l]) - tau).

This is the PyTorch route, which also prepares tables and gives the gradients. The native kernels
each compute the same from the embeddings.
"""

import ctypes
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import (
    numbered_blocks,
    row_blocks,
    signature_of,
    unit_stride,
    widest_float,
)
from semkernel.backends.base import Lookup, ScaledWeights
from semkernel.ops import validation

# For each temporary while preparing: 8 MB in float64, so that the table is the largest thing held.
_BLOCK_ELEMENTS = 1 << 20


class CosineWeights(NamedTuple):
    """The fused form's weights, computed at each call for the tokens that vote."""

    embeddings: Tensor  # [V, d]
    tau: float

    @classmethod
    def of(cls, embeddings: Tensor, tau: float) -> "CosineWeights":
        """In the form that backends take."""
        return cls(unit_stride(embeddings), round_to_float32(tau))

    def check(self, label_ids: Tensor) -> None:
        """That the kernels can read them. No value is looked at."""
        validation.check_embeddings(self.embeddings)
        validation.check_label_matrix(label_ids, self.embeddings.device)
        validation.checked_tau(self.tau)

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
    peak = weights.detach().amax(-1, keepdim=True)
    return ScaledWeights(peak.squeeze(-1).log(), weights / peak.where(peak > 0, 1.0))


def round_to_float32(value: float) -> float:
    """The GPU kernels hold tau in a float32, so every route must subtract that same number."""
    return ctypes.c_float(value).value


def blocks_from_embeddings(embeddings: Tensor, label_ids: Tensor, tau: float) -> Iterator[Tensor]:
    """The `[V, L]` weights, some rows at a time, for `WeightTable.pack`."""
    labels, tau = directions(embeddings[label_ids]), round_to_float32(tau)
    for tokens, rows in numbered_blocks(embeddings, label_ids.numel(), _BLOCK_ELEMENTS):
        weights = cosine_weights(rows, tokens, labels, label_ids, tau)
        if weights.sum().isnan():
            token = int(embeddings.isfinite().all(-1).logical_not().nonzero()[0])
            raise ValueError(f"output_embeddings must be finite, but row {token} is not")
        yield weights


def blocks_from_weights(weights: Tensor) -> Iterator[Tensor]:
    """The same from a user's own table, checked on the way."""
    for block in row_blocks(weights, weights.shape[1], _BLOCK_ELEMENTS):
        block = block.to(widest_float(block.device))
        invalid = ~(block.isfinite() & (block >= 0))
        if invalid.any():
            raise ValueError(f"weights must be finite and non-negative, got {block[invalid][0]}")
        yield block
