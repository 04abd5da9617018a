"""What every backend offers. Arguments arrive checked and in one form.

logits      [B, V], B >= 1, unit stride along V
embeddings  [V, d], unit stride along d
label_ids   contiguous int64 [L, T]; a label with fewer than T tokens repeats one
k           in 1..V
"""

from typing import Protocol

import torch
from torch import Tensor

from semkernel.backends.table import WeightTable


class Backend(Protocol):
    def refusal(self, device: torch.device, vocab: int, k: int, n_labels: int) -> str | None:
        """Why this call is beyond the backend's stated limits, if it is."""

    def fused(
        self,
        logits: Tensor,
        embeddings: Tensor,
        label_ids: Tensor,
        k: int,
        tau: float,
        with_totals: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """As `prepared`, but all NaN if an id is out of range or a label's row is zero."""

    def prepared(
        self, logits: Tensor, table: WeightTable, label_ids: Tensor, k: int, with_totals: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Probabilities `[B, L]` and, if asked for, `[B, 2]` of log_total and logsumexp."""
