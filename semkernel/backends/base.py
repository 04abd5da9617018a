"""What every backend is given, and what it returns. Arguments arrive checked and in one form.

logits      [B, V], B >= 1, unit stride along V
label_ids   contiguous int64 [L, T]; a label with fewer than T tokens repeats one
k           in 1..V

The weights come from `ops/`. A kernel reads their tensors, and the PyTorch route calls `lookup`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LABEL_TILE = 32  # a label for each lane of a warp; `kLabelTile` in csrc/problem.h


def count_tiles(n_labels: int) -> int:
    return -(-n_labels // LABEL_TILE)


class Result(NamedTuple):
    probs: Tensor  # float32 [B, L]
    totals: Tensor | None  # float32 [B, 2] of log_total and logsumexp, if they were asked for


def empty_result(logits: Tensor, label_ids: Tensor, with_totals: bool) -> Result:
    batch = logits.shape[0]
    probs = logits.new_empty(batch, label_ids.shape[0], dtype=torch.float32)
    return Result(probs, probs.new_empty(batch, 2) if with_totals else None)


class ScaledWeights(NamedTuple):
    """Some tokens' weights with each token's largest taken out, which keeps sums in range."""

    log_peak: Tensor  # [...]; -inf for a token that votes for nothing
    scaled: Tensor  # [..., L], at most 1

    def unscaled(self) -> Tensor:
        return self.scaled * self.log_peak.exp()[..., None]


Lookup = Callable[[Tensor], ScaledWeights]  # from token ids [...]


class Cosines(Protocol):
    """`ops.weights.CosineWeights`."""

    @property
    def embeddings(self) -> Tensor: ...  # [V, d], unit stride along d
    @property
    def tau(self) -> float: ...  # exact in float32
    def lookup(self, label_ids: Tensor) -> Lookup: ...


class Table(Protocol):
    """`ops.table.WeightTable`."""

    @property
    def log_peak(self) -> Tensor: ...
    @property
    def tile_index(self) -> Tensor: ...
    @property
    def tiles(self) -> Tensor: ...
    def lookup(self, label_ids: Tensor) -> Lookup: ...


class Backend(Protocol):
    def unsupported_reason(
        self, device: torch.device, vocab: int, k: int, n_labels: int
    ) -> str | None:
        """Why this call is beyond the backend's stated limits, if it is."""

    def fused(
        self, logits: Tensor, cosines: Cosines, label_ids: Tensor, k: int, with_totals: bool
    ) -> Result:
        """All NaN if an id is out of range or a label's row is zero."""

    def prepared(
        self, logits: Tensor, table: Table, label_ids: Tensor, k: int, with_totals: bool
    ) -> Result: ...
