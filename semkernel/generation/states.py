"""Where a row stands in its answer. A state never changes, so beams and drafts can share it."""

import enum
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from semkernel.scoring.trie import Tokens

FLOOR = -1e4  # the score of a token that is allowed, and has no probability
_LEAD = 1.05  # how far the likeliest label's token is put ahead; enough to show in bfloat16


class State(Protocol):
    """What every kind of state can do."""

    def after(self, token: int) -> "State":
        """The state of a row that has written this token next."""


class End(enum.Enum):
    """The states in which only the end of the sequence is offered."""

    DONE = enum.auto()
    ASTRAY = enum.auto()  # such as a spare beam, which was given a token that was not offered

    def after(self, token: int) -> State:
        return self


class Way(NamedTuple):
    """Tokens that a row may write, and the state that they lead to."""

    tokens: Tokens
    then: State
    label: int = 0


class Writing(NamedTuple):
    """A row has written `depth` tokens of each of these ways, none of which begins another."""

    ways: Sequence[Way]
    probs: Sequence[float] = (1.0,)  # by label
    depth: int = 0

    def after(self, token: int) -> State:
        ways = [way for way in self.ways if way.tokens[self.depth] == token]
        if not ways:
            return End.ASTRAY
        is_whole = len(ways[0].tokens) == self.depth + 1
        return ways[0].then if is_whole else Writing(ways, self.probs, self.depth + 1)

    def offers(self, is_drawn: bool) -> dict[int, float]:
        """Gives each next token the log of its labels' share of the probability.

        Labels that share a token can together outweigh the likeliest. That is right if the token
        `is_drawn`, but a greedy search would lose that label, so there its token is put first.
        """
        if len(self.ways) == 1:
            return {self.ways[0].tokens[self.depth]: 0.0}
        weights: dict[int, float] = defaultdict(float)
        for way in self.ways:
            weights[way.tokens[self.depth]] += self.probs[way.label]
        if not is_drawn:
            best = max(self.ways, key=lambda way: self.probs[way.label]).tokens[self.depth]
            rival = max((weight for token, weight in weights.items() if token != best), default=0)
            weights[best] = max(weights[best], _LEAD * rival)
        total = sum(weights.values())
        return {
            t: math.log(weight / total) if weight > 0 else FLOOR for t, weight in weights.items()
        }


class Undecided(NamedTuple):
    """A label begins here, and its probabilities are not yet known."""

    field: int
    styles: Sequence[Sequence[Way]]  # each has a way for every label: with a space, or without

    def after(self, token: int) -> State:
        return Writing([way for ways in self.styles for way in ways]).after(token)


def fixed(tokens: Tokens, then: State) -> State:
    """The state that writes these tokens."""
    return Writing([Way(tokens, then)]) if tokens else then
