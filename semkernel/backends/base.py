"""What every backend is given, and what it returns. Arguments arrive checked and in one form.

logits      [B, V], B >= 1, unit stride along V
label_ids   contiguous int64 [L, T]; a label with fewer than T tokens repeats one. In the prepared
            form T may be 0, and a row where nobody votes then gets even probabilities
k           in 1..V

The weights come from `ops/`. A kernel reads their tensors, and the PyTorch route calls `lookup`.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from semkernel.reference import MAX_GAP

LABEL_TILE = 32  # a label for each lane of a warp; `kLabelTile` in csrc/problem.h


def count_tiles(n_labels: int) -> int:
    return -(-n_labels // LABEL_TILE)


class Result(NamedTuple):
    """What a backend returns for B rows."""

    probs: Tensor  # float32 [B, L]
    totals: Tensor | None  # float32 [B, 2] of log_total and logsumexp, if they were asked for


class ScaledWeights(NamedTuple):
    """Some tokens' weights with each token's largest taken out, which keeps sums in range."""

    log_peak: Tensor  # [...]; -inf for a token that votes for nothing
    scaled: Tensor  # [..., L], at most 1

    def unscaled(self) -> Tensor:
        return self.scaled * self.log_peak.exp()[..., None]


Lookup = Callable[[Tensor], ScaledWeights]  # from token ids [...]


class Cosines(Protocol):
    """The fused form's weights, as a backend sees `ops.weights.CosineWeights`."""

    @property
    def embeddings(self) -> Tensor: ...  # [V, d], unit stride along d
    @property
    def tau(self) -> float: ...  # exact in float32
    def lookup(self, label_ids: Tensor) -> Lookup: ...
    def check_values(self, label_ids: Tensor) -> None: ...


class Tiles(Protocol):
    """The prepared form's weights, as a backend sees `ops.table.WeightTable`."""

    @property
    def log_peak(self) -> Tensor: ...
    @property
    def tile_index(self) -> Tensor: ...
    @property
    def tiles(self) -> Tensor: ...
    def lookup(self, label_ids: Tensor) -> Lookup: ...
    def check_values(self, label_ids: Tensor) -> None: ...


class Shape(NamedTuple):
    """All that a launcher is made for. Addresses and row strides may change from call to call."""

    device: torch.device
    batch: int
    vocab: int
    k: int
    n_labels: int
    ids_per_label: int
    logits_dtype: torch.dtype
    with_totals: bool = False
    # The prepared form only.
    stored_tiles: int = 0
    # The fused form only.
    embeddings_dtype: torch.dtype | None = None
    dim: int = 0
    tau: float = 0.0
    # Both forms. It is an argument of the kernels, so no value has a compilation of its own.
    temperature: float = 1.0

    @property
    def inverse_temperature(self) -> float:
        """What the kernels multiply a difference of logits by. A logit itself might overflow."""
        return 1 / self.temperature

    @property
    def reach(self) -> float:
        """How far below the largest logit a voter may lie. Every route cuts at this float32."""
        return ctypes.c_float(MAX_GAP * self.temperature).value

    @property
    def is_fused(self) -> bool:
        return self.embeddings_dtype is not None


def allocator_of(shape: Shape) -> Callable[[], Result]:
    """Makes empty results. Of torch's ways to make a tensor, this takes the least time."""
    probs = (shape.batch, shape.n_labels), (shape.n_labels, 1)
    totals = (shape.batch, 2), (2, 1)
    empty = functools.partial(torch.empty_strided, dtype=torch.float32, device=shape.device)
    if shape.with_totals:
        return lambda: Result(empty(*probs), empty(*totals))
    return lambda: Result(empty(*probs), None)


class Operands(NamedTuple):
    """What a launcher takes besides the logits."""

    weights: Any  # `Cosines` or `Tiles`
    label_ids: Tensor
    # Of label_ids, log_peak, tile_index, tiles and embeddings, or 0; then the embeddings' stride.
    addresses: tuple[int, ...]


# An id or index out of range is never followed, and gives NaN or a `ValueError`. So does a label
# whose embedding is zero.
Launcher = Callable[[Tensor, Operands], Result]


class Backend(Protocol):
    """One implementation of the operator."""

    def unsupported_reason(self, shape: Shape) -> str | None:
        """Why this shape is beyond the backend's stated limits, if it is."""

    def launcher(self, shape: Shape) -> Launcher:
        """Makes the function that answers calls of this shape, doing ahead all that it can.

        Either may raise `BackendError`.
        """
