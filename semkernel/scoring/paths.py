"""The probability of spellings that take further forward passes."""

import sys
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel._utils.iteration import chunks
from semkernel.errors import InputError
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.trie import Node, Tokens


class Request(NamedTuple):
    """A continuation whose next logits are wanted."""

    row: int
    tokens: Tokens  # that follow the row's prompt


Extend = Callable[[Sequence[Request]], Tensor]  # gives the next logits for each request

DEFAULT_PRUNE = 1e-3  # with 77 labels it moves no probability by 0.005: see the classifier's tests
# A pruned branch is credited with this share of its probability, so that no label is left at 0.
_PRUNED_CREDIT = 0.1
_FULL_PASS = 64  # tokens, which cost little more than a few
_GUESSES_EACH = 8  # for each branch that is wanted
_USUAL_STEP = 0.5  # the probability that is guessed for a token
_NEAR = 0.02  # how far the threshold may still sink

_Place = tuple[int, Node]  # a row, and a branch's node


def checked_prune(prune: float) -> float:
    if not 0 <= prune < 1:
        raise InputError(f"prune must lie in [0, 1), got {prune}")
    return prune


class _Branch(NamedTuple):
    node: Node
    probability: float


class FirstTokens(NamedTuple):
    """The logits that a search starts from, for B rows with the same labels."""

    spellings: Spellings
    own: Tensor  # [B, any], of the labels' own tokens
    path_starts: Tensor  # [B, P], of the paths' first tokens

    @classmethod
    def of(cls, spellings: Spellings, logits: Tensor) -> "FirstTokens":
        own = [token for tokens in spellings.own_tokens for token in tokens]
        return cls(spellings, logits[:, own], logits[:, list(spellings.paths)])


def path_scores(
    groups: Sequence[FirstTokens],
    extend: Extend,
    prune: float,
    at_once: int = sys.maxsize,
    may_guess: bool = False,
) -> list[Tensor]:
    """Finds the log of each label's probability along its paths, on the logits' scale.

    Each group gets `[B, L]`. Their rows are numbered in turn, and share every pass. Branches are
    followed a token at a time, unless they hold at most `prune` of the labels' probability.

    `extend` is asked for at most `at_once` branches in a call. With `may_guess` it is also asked
    for those that may be wanted next, which saves passes and changes no result.
    """
    started = list(map(_start, groups))
    every_search = [search for searches, _ in started for search in searches]
    _follow(every_search, extend, prune, at_once, may_guess)
    scores = []
    for group, (searches, shift) in zip(groups, started, strict=True):
        found = torch.tensor([search.result() for search in searches], dtype=torch.float64)
        scores.append(found.view(-1, len(group.spellings.names)).clamp(min=0).log() + shift)
    return scores


def _start(group: FirstTokens) -> tuple[list["_Search"], Tensor]:
    """Begins each row's search, and gives what was taken off its logits."""
    spellings, own, path_starts = group
    firsts, n_own = torch.cat([own.cpu().double(), path_starts.cpu().double()], 1), own.shape[1]
    # Only ratios matter below, so the rest of the vocabulary is never read.
    shift = firsts.logsumexp(-1, keepdim=True).nan_to_num(0, 0, 0)
    relative = (firsts - shift).exp()
    own_mass = relative[:, :n_own].sum(-1).tolist()
    searches = [_Search(len(spellings.names), mass) for mass in own_mass]
    for search, probabilities in zip(searches, relative[:, n_own:].tolist(), strict=True):
        for node, probability in zip(spellings.paths.values(), probabilities, strict=True):
            search.reach(node, probability)
    return searches, shift


def _follow(
    searches: Sequence["_Search"], extend: Extend, prune: float, at_once: int, may_guess: bool
) -> None:
    steps: dict[_Place, list[float]] = {}  # each child's probability
    while likely := [
        (row, branch) for row, search in enumerate(searches) for branch in search.take_likely(prune)
    ]:
        wanted = [(row, node) for row, (node, _) in likely if (row, node) not in steps]
        # A lone branch is mostly a dead end, and a pass of one token is the cheapest.
        room = min(_GUESSES_EACH * (len(wanted) - 1), min(at_once, _FULL_PASS) - len(wanted))
        if may_guess and room > 0:
            wanted += _guesses(searches, likely, steps.keys() | wanted)[:room]
        for places in chunks(wanted, at_once):
            steps |= zip(places, _step_probabilities(extend, places), strict=True)
        for row, (node, probability) in likely:
            for child, step in zip(node.children.values(), steps[row, node], strict=True):
                searches[row].reach(child, probability * step)


def _step_probabilities(extend: Extend, places: Sequence[_Place]) -> list[list[float]]:
    logits = extend([Request(row, node.tokens) for row, node in places])
    pairs = [(i, token) for i, (_, node) in enumerate(places) for token in node.children]
    at = tuple(torch.tensor(pairs, device=logits.device).T)
    found = iter(logits.float().log_softmax(-1)[at].cpu().double().exp().tolist())
    return [list(islice(found, len(node.children))) for _, node in places]


def _guesses(
    searches: Sequence["_Search"], likely: list[tuple[int, _Branch]], known: set[_Place]
) -> list[_Place]:
    """The branches that may be followed later, the likeliest first."""
    level = likely + [
        (row, branch) for row, search in enumerate(searches) for branch in search.open
    ]
    found = []
    while level := [x for x in level if x[1].probability > searches[x[0]].threshold * _NEAR]:
        found += level
        level = [
            (row, _Branch(child, probability * _USUAL_STEP))
            for row, (node, probability) in level
            for child in node.children.values()
            if _is_undecided(child)
        ]
    found.sort(key=lambda each: -each[1].probability)
    return [(row, node) for row, (node, _) in found if (row, node) not in known]


def _is_undecided(node: Node) -> bool:
    """Whether what follows this node can still change a label's probability."""
    return bool(node.children) and node.labels_below != {node.label}


class _Search:
    """One row's breadth-first walk through the trie."""

    def __init__(self, n_labels: int, own_mass: float) -> None:
        self._own_mass = own_mass
        self._found = [0.0] * n_labels
        self.open: list[_Branch] = []
        self.threshold = 0.0

    def reach(self, node: Node, probability: float) -> None:
        if not probability > 0:  # also NaN
            return
        if node.label is not None:
            self._found[node.label] += probability
            if node.shorter_label is not None:
                self._found[node.shorter_label] -= probability
        if _is_undecided(node):
            self.open.append(_Branch(node, probability))

    def take_likely(self, prune: float) -> list[_Branch]:
        # Open branches count as if they all led to labels. As they prove not to, the
        # threshold sinks, and branches that were passed over get their turn.
        still_possible = sum(p for node, p in self.open if node.label is None)
        self.threshold = threshold = prune * (self._own_mass + sum(self._found) + still_possible)
        likely = [branch for branch in self.open if branch.probability > threshold]
        self.open = [branch for branch in self.open if not branch.probability > threshold]
        return likely

    def result(self) -> list[float]:
        found = list(self._found)
        for node, probability in self.open:
            for label in node.labels_below:
                found[label] += _PRUNED_CREDIT * probability / len(node.labels_below)
        return found
