"""The labels' own tokens as one padded tensor, so that all labels are read at once."""

import math

import torch
from torch import Tensor

from semkernel._utils.tensors import columns_of


class OwnTokens:
    """The own tokens of the N labels that have any. The others are spelled only by paths."""

    def __init__(self, by_label: list[list[int]], device: torch.device) -> None:
        width = max(1, *map(len, by_label))
        padded = torch.tensor([ids + [-1] * (width - len(ids)) for ids in by_label], device=device)
        self.device, self._n_labels = device, len(by_label)
        self.all = padded[padded >= 0]
        self.labels = (padded[:, 0] >= 0).nonzero()[:, 0]
        self.padded = padded[self.labels]  # [N, T], with -1 after a label's last
        self.ids, self._is_padding = self.padded.clamp(min=0), self.padded < 0
        self._flat_ids = self.ids.flatten()

    def scores(self, logits: Tensor) -> Tensor:
        """`[B, N, T]`, the logits of each label's own tokens, padded with -inf."""
        own = columns_of(logits, self._flat_ids).view(logits.shape[0], *self.ids.shape)
        return own.float().masked_fill_(self._is_padding, -math.inf)

    def totals(self, logits: Tensor) -> Tensor:
        """`[B, N]`, the logsumexp of each label's own tokens."""
        return self.scores(logits).logcumsumexp(-1).select(-1, -1)  # one kernel, and not nine

    def weights(self) -> Tensor:
        """`[len(all), L]`: 1 for a token's own label."""
        is_own = (self.all[:, None, None] == self.ids) & ~self._is_padding
        return self.for_every_label(is_own.any(-1).float(), 0.0)

    def for_every_label(self, columns: Tensor, fill: float) -> Tensor:
        """Widens `[B, N]` to `[B, L]`, with `fill` for the labels that have no own token."""
        blank = columns.new_full((len(columns), self._n_labels), fill)
        return blank.index_copy(1, self.labels, columns)
