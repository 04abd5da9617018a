"""The scores that steer `generate` along one spelling of one label, and then to a stop."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.scoring.scorer import Scorer
from semkernel.scoring.trie import Node

_FLOOR = -1e4  # finite, so that a token stays available after another processor has masked it
# `A` and `f` begin labels, but mostly other words, and a step cannot look ahead to tell.
_FRAGMENT_DISCOUNT = math.log(0.1)


class Choices(NamedTuple):
    tokens: Tensor  # [rows, N], or [N] if every row has the same
    log_probs: Tensor  # [rows, N]


class Steering:
    def __init__(self, scorer: Scorer, eos_token_id: int) -> None:
        spellings = scorer.spellings
        self._scorer, self._eos = scorer, eos_token_id
        self._path_ids = torch.tensor(list(spellings.paths), dtype=torch.int64)
        self._discounts = torch.tensor(
            [_FRAGMENT_DISCOUNT * spellings.is_fragment(node) for node in spellings.paths.values()]
        )

    def weigh(self, node: Node, scores: Tensor) -> Choices:
        """The tokens allowed after `node`."""
        return self._later_step(node, scores) if node.tokens else self._first_step(scores)

    def _first_step(self, scores: Tensor) -> Choices:
        """A label's votes go to the likeliest of its own tokens; a path stands for itself."""
        own, device = self._scorer.own, scores.device
        moved = scores.to(own.device, torch.float32)  # the head may be on another device
        votes = self._scorer.first_token_scores(moved)[:, own.labels].to(device)
        likeliest, path_ids = own.likeliest(moved).to(device), self._path_ids.to(device)
        tokens = torch.cat([likeliest, path_ids.expand(len(scores), -1)], 1)
        paths = scores[:, path_ids] + self._discounts.to(device)
        return Choices(tokens, _normalise(torch.cat([votes, paths], 1)))

    def _later_step(self, node: Node, scores: Tensor) -> Choices:
        tokens = list(node.children)
        log_probs = scores.log_softmax(-1)[:, tokens]
        if node.label is not None:  # stopping gets all that does not go on to a longer spelling
            rest = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=0).log()
            tokens, log_probs = [*tokens, self._eos], torch.cat([log_probs, rest], 1)
        return Choices(torch.tensor(tokens, device=scores.device), _normalise(log_probs))

    def only_choice(self, node: Node | None) -> int | None:
        """The next token, where there is nothing to weigh. `None` is a finished row."""
        if node is None or node.labels_below == {node.label}:
            return self._eos
        if node.label is None and len(node.children) == 1:
            return next(iter(node.children))
        return None


def _normalise(log_weights: Tensor) -> Tensor:
    return log_weights.nan_to_num(_FLOOR, 0.0, _FLOOR).log_softmax(-1)
