"""The labels' own tokens as one padded tensor, so that all labels are read at once."""

import math

import torch
from torch import Tensor


class OwnTokens:
    def __init__(self, by_label: list[list[int]], device: torch.device) -> None:
        width = max(1, *map(len, by_label))
        padded = torch.tensor([ids + [-1] * (width - len(ids)) for ids in by_label], device=device)
        self._ids, self._is_padding = padded.clamp(min=0), padded < 0  # [L, T]
        self.device = device
        self.all = padded[padded >= 0]
        # The labels that have any. The others are spelled only by paths.
        self.labels = (padded[:, 0] >= 0).nonzero()[:, 0]

    def scores(self, logits: Tensor) -> Tensor:
        """`[B, L, T]`, the logits of each label's own tokens, padded with -inf."""
        own = logits.to(self.device)[:, self._ids].float()
        return own.masked_fill(self._is_padding, -math.inf)

    def likeliest(self, logits: Tensor) -> Tensor:
        """For each row and each of `labels`, its own token with the largest logit."""
        return self._ids[self.labels, self.scores(logits)[:, self.labels].argmax(-1)]

    def weights(self) -> Tensor:
        """`[N, L]` for the tokens in `all`: 1 for a token's own label."""
        return ((self.all[:, None, None] == self._ids) & ~self._is_padding).any(-1).float()
