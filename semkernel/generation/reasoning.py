"""The states of a row before its answer, while it has not yet written the text in `after`."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from semkernel.generation.phrase import Phrase
from semkernel.generation.states import End, State


class Reasoning:
    """Leads rows through their free text and the phrase to `answer`."""

    def __init__(self, phrase: Phrase, eos_token_ids: Sequence[int], answer: State) -> None:
        self.phrase, self.eos_token_ids, self.answer = phrase, eos_token_ids, answer
        self.line_breaks = frozenset(phrase.line_breaks)

    def after_phrase(self, n_pauses: int) -> State:
        return Pausing(self, n_pauses) if n_pauses else self.answer

    def redirect_stops(self, states: list[State], scores: Tensor) -> None:
        """Moves a thinking row's probability of stopping to the phrase's next token, in place.

        A model that would stop has finished its thoughts. Where that is the token's main reason,
        the row's state is marked to write the rest too, or `Em` may become `Emily`.
        """
        thinking = {row: x for row, x in enumerate(states) if isinstance(x, Thinking)}
        places = [[row, state.onward] for row, state in thinking.items()]
        rows, onward = torch.tensor(places, device=scores.device).split(1, dim=1)
        stops = rows.new_tensor([x for x in self.eos_token_ids if x < scores.shape[1]])
        stop, anyway = scores[rows, stops].logsumexp(-1, keepdim=True), scores[rows, onward]
        scores[rows, onward], scores[rows, stops] = anyway.logaddexp(stop), -math.inf
        for row in compress(thinking, (stop > anyway)[:, 0].tolist()):
            states[row] = thinking[row]._replace(would_stop=True)


class Thinking(NamedTuple):
    """A row that writes freely, and whose text ends in a state of the phrase's automaton."""

    reasoning: Reasoning
    matched: int = 0
    would_stop: bool = False

    @property
    def onward(self) -> int:
        return self.reasoning.phrase.instead_of_stopping[self.matched]

    def after(self, token: int) -> State:
        if token in self.reasoning.eos_token_ids:
            return End.DONE
        if self.would_stop and token == self.onward:
            return _advanced(Concluding, self.reasoning, self.matched, token)
        return _advanced(Thinking, self.reasoning, self.matched, token)


class Concluding(NamedTuple):
    """A row for which the rest of the phrase is written."""

    reasoning: Reasoning
    matched: int

    @property
    def token(self) -> int:
        return self.reasoning.phrase.forced[self.matched]

    def after(self, token: int) -> State:
        if token != self.token:
            return End.ASTRAY
        return _advanced(Concluding, self.reasoning, self.matched, token)


class Pausing(NamedTuple):
    """A row that may leave a line between a closing tag and its answer."""

    reasoning: Reasoning
    n_left: int

    def after(self, token: int) -> State:
        if token in self.reasoning.line_breaks:
            return self.reasoning.after_phrase(self.n_left - 1)
        return self.reasoning.answer.after(token)


def _advanced(
    kind: type[Thinking | Concluding], reasoning: Reasoning, matched: int, token: int
) -> State:
    phrase = reasoning.phrase
    matched = phrase.transitions.item(matched, token)
    if matched == len(phrase.transitions):
        return reasoning.after_phrase(phrase.n_pauses)
    return kind(reasoning, matched)
