"""The probability of spellings that take further forward passes."""

import sys
from collections.abc import Callable, Iterator, Sequence, Set
from itertools import chain, islice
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

    spellings: Sequence[Spellings]  # those that each row follows
    tokens: list[int]  # with which any of them begins
    logits: Tensor  # [B, tokens]

    @classmethod
    def of(cls, spellings: Sequence[Spellings], logits: Tensor) -> "FirstTokens":
        with_paths = [each for each in set(spellings) if each.paths]
        tokens = sorted({token for each in with_paths for token in each.root.children})
        return cls(spellings, tokens, logits[:, tokens] if tokens else logits[:, :0])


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
        found = shift.new_tensor([search.result() for search in searches])
        scores.append(found.view(-1, len(group.spellings[0].names)).clamp(min=0).log() + shift)
    return scores


def _start(group: FirstTokens) -> tuple[list["_Search"], Tensor]:
    """Begins each row's search, and gives what was taken off its logits."""
    firsts = group.logits.cpu().double()
    # Only ratios matter below, so the rest of the vocabulary is never read.
    shift = firsts.logsumexp(-1, keepdim=True).nan_to_num(0, 0, 0)
    searches = []
    for spellings, relative in zip(group.spellings, (firsts - shift).exp().tolist(), strict=True):
        of_token = dict(zip(group.tokens, relative, strict=True))
        own_mass = sum(of_token[t] for t in chain(*spellings.own_tokens)) if spellings.paths else 0
        searches.append(_Search(spellings, own_mass))
        for token, node in spellings.paths.items():
            searches[-1].reach(node, of_token[token])
    return searches, shift


def _follow(
    searches: Sequence["_Search"], extend: Extend, prune: float, at_once: int, may_guess: bool
) -> None:
    """Advances all the searches a token at a time, until no branch is likely enough to follow."""
    steps: dict[_Place, list[float]] = {}  # each child's probability
    while likely := [
        (row, branch) for row, search in enumerate(searches) for branch in search.take_likely(prune)
    ]:
        wanted = [(row, node) for row, (node, _) in likely if (row, node) not in steps]
        if may_guess:
            wanted += _guesses(searches, likely, wanted, steps.keys(), min(at_once, _FULL_PASS))
        for places in chunks(wanted, at_once):
            steps |= zip(places, _step_probabilities(extend, places), strict=True)
        for row, (node, probability) in likely:
            for child, step in zip(node.children.values(), steps[row, node], strict=True):
                searches[row].reach(child, probability * step)


def _step_probabilities(extend: Extend, places: Sequence[_Place]) -> list[list[float]]:
    """Runs the model on some branches, and gives the probability of each one's children."""
    logits = extend([Request(row, node.tokens) for row, node in places])
    pairs = [(i, token) for i, (_, node) in enumerate(places) for token in node.children]
    at = tuple(torch.tensor(pairs, device=logits.device).T)
    found = iter(logits.float().log_softmax(-1)[at].cpu().double().exp().tolist())
    return [list(islice(found, len(node.children))) for _, node in places]


def _guesses(
    searches: Sequence["_Search"],
    likely: list[tuple[int, _Branch]],
    wanted: list[_Place],
    done: Set[_Place],
    full_pass: int,
) -> list[_Place]:
    """The branches that may be followed later, each after its parent."""
    if all(searches[row].is_verbatim for row, _ in wanted):  # they seldom lead nowhere
        return [(row, below) for row, node in wanted for below in _undecided_below(node)]
    # A lone branch is mostly a dead end, and a pass of one token is the cheapest.
    if (room := min(_GUESSES_EACH * (len(wanted) - 1), full_pass - len(wanted))) <= 0:
        return []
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
    known = done | {*wanted}
    return [(row, node) for row, (node, _) in found if (row, node) not in known][:room]


def _undecided_below(node: Node) -> Iterator[Node]:
    for child in filter(_is_undecided, node.children.values()):
        yield child
        yield from _undecided_below(child)


def _is_undecided(node: Node) -> bool:
    """Whether what follows this node can still change a label's probability."""
    return bool(node.children) and node.labels_below != {node.label}


class _Search:
    """One row's breadth-first walk through the trie."""

    def __init__(self, spellings: Spellings, own_mass: float) -> None:
        self._own_mass, self.is_verbatim = own_mass, spellings.is_verbatim
        self._prune_factor, self._found = spellings.prune_factor, [0.0] * len(spellings.names)
        self.open: list[_Branch] = []
        self.threshold = 0.0

    def reach(self, node: Node, probability: float) -> None:
        """Credits any label whose spelling ends here, and keeps the branch if it goes on."""
        if not probability > 0:  # also NaN
            return
        if node.label is not None:
            self._found[node.label] += probability
            if node.shorter_label is not None:
                self._found[node.shorter_label] -= probability
        if _is_undecided(node):
            self.open.append(_Branch(node, probability))

    def take_likely(self, prune: float) -> list[_Branch]:
        """Removes and gives the open branches that are above the pruning threshold."""
        # Open branches count as if they all led to labels. As they prove not to, the
        # threshold sinks, and branches that were passed over get their turn.
        still_possible = sum(p for node, p in self.open if node.label is None)
        if not (self.is_verbatim and self.threshold):  # so that one pass is enough
            mass = self._own_mass + sum(self._found) + still_possible
            self.threshold = prune * self._prune_factor * mass
        threshold = self.threshold
        likely = [branch for branch in self.open if branch.probability > threshold]
        self.open = [branch for branch in self.open if not branch.probability > threshold]
        return likely

    def result(self) -> list[float]:
        """Gives each label's probability, with a little credit for its pruned branches."""
        found = list(self._found)
        for node, probability in self.open:
            for label in node.labels_below:
                found[label] += _PRUNED_CREDIT * probability / len(node.labels_below)
        return found
