"""The text after which the answer comes: finding it in tokens, and writing it for the model."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from semkernel.generation.token_bytes import byte_columns, token_bytes

_CLOSING_TAG = re.compile(r"(</[^<>]+>|\[/[^][]+\])\Z")
_PAUSES = 2  # a blank line is one token or two


class Phrase:
    """A Knuth-Morris-Pratt automaton over bytes, run through every token of the vocabulary.

    So the phrase is found however tokens split or merge it, as in `:**`. State q < n has matched q
    of the n bytes, n is the start of a line, and n + 1 has found them all.

    Attributes:
        transitions: `[n + 1, V]`, the state after each token.
        forced: for each state, the token to write once the budget is spent.
        instead_of_stopping: for each state, the token that takes the place of the sequence's end.
        n_pauses: how many `line_breaks` may follow. Thinking models leave a line after `</think>`.
        most_steps: from the first generated token to the answer, if there is a budget.
    """

    def __init__(
        self,
        text: str,
        tokenizer: Any,
        vocab: int,
        eos_token_ids: Sequence[int],
        budget: int | None = None,
    ) -> None:
        if not isinstance(text, str) or not text.strip(" "):
            raise ValueError(f"after must be some text, got {text!r}")
        is_count = isinstance(budget, Integral) and not isinstance(budget, bool)
        if budget is not None and not (is_count and budget >= 0):
            raise ValueError(f"budget must be a number of tokens, 0 or more, got {budget!r}")
        self.text = text.strip(" ")  # a space belongs to the token that follows it
        self.budget = budget
        pieces = token_bytes(tokenizer, vocab)
        self.transitions = _run_through(_byte_transitions(self.text.encode()), pieces)
        self.n_pauses = _PAUSES if _CLOSING_TAG.search(self.text) else 0
        self.line_breaks = [
            i for i, piece in enumerate(pieces) if b"\n" in piece and piece.isspace()
        ]

        # Of tokens with the same bytes, the last is the ordinary one and the first a byte fallback.
        token_of = {piece: i for i, piece in enumerate(pieces) if i not in eos_token_ids}
        self.instead_of_stopping = self._tokens_onward(token_of)
        self.forced = [token_of.get(b"\n", self.instead_of_stopping[0])]
        self.forced += self.instead_of_stopping[1:]
        self.most_steps = 0 if budget is None else budget + self._steps_to_write() + self.n_pauses

    def _tokens_onward(self, token_of: dict[bytes, int]) -> list[int]:
        """For each state, the token that gets furthest, by going on or by beginning again."""
        text = self.text.encode()

        def longest(*rests: bytes) -> list[int]:
            starts = (rest[:n] for rest in rests for n in range(len(rest), 0, -1))
            return [token_of[start] for start in starts if start in token_of]

        within_a_line, on_a_new_one = longest(b" " + text, text), longest(text, b" " + text)
        choices = [longest(text[q:]) + within_a_line for q in range(1, len(text))]
        progress = np.array([*range(len(text)), 0, len(text)])[self.transitions]
        return [
            max(tokens, key=row.__getitem__, default=0)
            for tokens, row in zip([within_a_line, *choices, on_a_new_one], progress, strict=True)
        ]

    def _steps_to_write(self) -> int:
        found, states = len(self.transitions), set(range(len(self.transitions)))
        for steps in range(1, found + 1):
            states = {self.transitions[state, self.forced[state]] for state in states} - {found}
            if not states:
                return steps
        raise ValueError(f"the model has no tokens for {self.text!r}; give another text as after")


def phrase_of(
    after: str | None, budget: int | None, tokenizer: Any, vocab: int, eos_token_ids: Sequence[int]
) -> Phrase | None:
    if after is None and budget is not None:
        raise ValueError('budget needs the text that ends the reasoning, such as after="Label:"')
    return None if after is None else Phrase(after, tokenizer, vocab, eos_token_ids, budget)


def _byte_transitions(text: bytes) -> np.ndarray:
    """Builds the automaton's table `[states, 256]`: the state after each byte."""
    n, fallback = len(text), 0
    table = np.zeros((n + 2, 256), np.min_scalar_type(n + 1))
    for state, byte in enumerate(text):
        table[state], fallback = table[fallback], table[fallback, byte]
        table[state, byte] = state + 1
    table[table == n] = table[n + 1] = n + 1
    table[n] = table[0]
    table[table[:, ord("\n")] == 0, ord("\n")] = n
    return table


def _run_through(by_byte: np.ndarray, pieces: list[bytes]) -> np.ndarray:
    """Gives the state after each token from each state, `[states, V]`."""
    states = np.tile(np.arange(len(by_byte) - 1, dtype=by_byte.dtype), (len(pieces), 1))
    for tokens, values in byte_columns(pieces):
        states[tokens] = by_byte[states[tokens], values]
    return states.T
