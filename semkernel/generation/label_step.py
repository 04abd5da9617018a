"""The step at which a label begins: which tokens are offered, and what each is worth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.tensors import columns_of
from semkernel.generation import steering
from semkernel.generation.steering import Choices, floored
from semkernel.scoring.scorer import Reading, Scorer

# `A` and `f` begin labels, but mostly other words, and a step cannot look ahead to tell.
_FRAGMENT_DISCOUNT = math.log(0.1)


class LabelLogits(NamedTuple):
    """All that is kept of a step's logits."""

    reading: Reading
    path_starts: Tensor  # [B, P], the logits of the paths' first tokens


class LabelStep:
    """Steers the step at which a label begins.

    Its columns are the labels that have own tokens, and then the paths. A label's votes go to the
    likeliest of its own tokens, and a path stands for itself. If each label may be `written` in
    one way only, a column counts for that way's first token instead.
    """

    def __init__(self, scorer: Scorer, written: Sequence[Sequence[int]] | None = None) -> None:
        self.scorer, spellings, device = scorer, scorer.spellings, scorer.own.device
        self._path_ids = torch.tensor(list(spellings.paths), dtype=torch.int64, device=device)
        is_fragment = list(map(spellings.is_fragment, spellings.paths.values()))
        self._discounts = _FRAGMENT_DISCOUNT * torch.tensor(is_fragment, device=device).float()
        self._labels = torch.arange(len(scorer.own.ids), device=device)
        self._targets = None
        if written is not None:
            self._targets = torch.tensor(_targets(scorer, written), device=device)
            self._distinct, self._places = self._targets.unique(return_inverse=True)

    def read(self, logits: Tensor) -> LabelLogits:
        logits = self.scorer.within_reach(logits)
        return LabelLogits(self.scorer.read(logits), columns_of(logits, self._path_ids))

    def steer(self, scores: Tensor, steered: Tensor, is_meant: Tensor | None) -> LabelLogits:
        """Writes the offered tokens' log-probabilities into those rows of `steered`."""
        scores = self.scorer.within_reach(scores)
        found, own = self.read(scores), self.scorer.own
        weights = self.scorer.step_scores(found.reading, found.path_starts + self._discounts)
        weights = floored(weights)
        if self._targets is None:
            likeliest = own.ids[self._labels, own.scores(scores).argmax(-1)]
            tokens = torch.cat([likeliest, self._path_ids.expand(found.path_starts.shape)], 1)
            choices = Choices(tokens, weights.log_softmax(-1))
        else:
            choices = self._by_target(weights.masked_fill_(self._targets < 0, -math.inf))
        steering.write(
            choices if is_meant is None else steering.only_where(is_meant, choices), steered
        )
        return found

    def _by_target(self, weights: Tensor) -> Choices:
        totals = weights.new_zeros(weights.shape[0], self._distinct.shape[0])
        log_probs = floored(totals.index_add_(1, self._places, weights.softmax(-1)).log())
        tokens = self._distinct.expand(totals.shape)
        return Choices(tokens.clamp(min=0), log_probs.masked_fill_(tokens < 0, -math.inf))


def _targets(scorer: Scorer, written: Sequence[Sequence[int]]) -> list[int]:
    """Another spelling's path counts for a label if it leads to no other, and else for none."""
    firsts = [tokens[0] for tokens in written]
    targets = [firsts[label] for label in scorer.own.labels.tolist()]
    for token, node in scorer.spellings.paths.items():
        its_label = firsts[min(node.labels_below)] if len(node.labels_below) == 1 else -1
        targets.append(token if token in firsts else its_label)
    return targets
