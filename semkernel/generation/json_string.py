"""A JSON string that the model writes freely: which tokens keep it valid, and within its length.

The grammar is a small automaton over bytes, which checks escapes and UTF-8. Every token is run
through it once, so that a step is one comparison of a row of bytes with the room that is left.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semkernel.generation.states import FLOOR, End, State, fixed
from semkernel.generation.token_bytes import byte_columns, token_bytes

_HEX = b"0123456789abcdefABCDEF"
_TAIL = range(0x80, 0xC0)
# The states inside the string. Unicode's table 3-7 gives the bytes of well-formed UTF-8.
_INSIDE: dict[str, list[tuple[Iterable[int], str]]] = {
    "between characters": [
        (range(0x20, 0x80), "between characters"),
        (b'"', "closed"),
        (b"\\", "escape"),
        (range(0xC2, 0xE0), "1 byte"),
        (range(0xE1, 0xF0), "2 bytes"),
        (range(0xF1, 0xF4), "3 bytes"),
        *(([lead], f"{lead:X}") for lead in (0xE0, 0xED, 0xF0, 0xF4)),
    ],
    "1 byte": [(_TAIL, "between characters")],
    "2 bytes": [(_TAIL, "1 byte")],
    "3 bytes": [(_TAIL, "2 bytes")],
    "E0": [(range(0xA0, 0xC0), "1 byte")],
    "ED": [(range(0x80, 0xA0), "1 byte")],
    "F0": [(range(0x90, 0xC0), "2 bytes")],
    "F4": [(range(0x80, 0x90), "2 bytes")],
    "escape": [(b'"\\/bfnrt', "between characters"), (b"u", "4 digits")],
    "4 digits": [(_HEX, "3 digits"), (b"dD", "uD")],
    "uD": [(b"01234567", "2 digits")],  # no surrogates: such characters are written as they are
    "3 digits": [(_HEX, "2 digits")],
    "2 digits": [(_HEX, "1 digit")],
    "1 digit": [(_HEX, "between characters")],
}
_GRAMMAR = _INSIDE | {"closed": [(b",", ","), (b"}", "}")], ",": [], "}": [], "invalid": []}
_NUMBER = {name: number for number, name in enumerate(_GRAMMAR)}
_BETWEEN, _CLOSED, _INVALID = (_NUMBER[x] for x in ("between characters", "closed", "invalid"))

_CLOSERS = {b'"', b",", b"}", b'",', b'"}'}
_BANNED = 255  # in place of a token's number of characters
_STEPS_TO_CLOSE = 2  # the quote, and the comma
_BYTES_OF_A_CHAR, _BYTES_OF_AN_ESCAPE = 4, 6  # at most, and each may be a token
_USUAL_TOKENS = 256  # for a string without a maxLength


class StringSpec(NamedTuple):
    """What a schema says of a string. Lengths are in characters."""

    min_length: int = 0
    max_length: int | None = None
    is_optional: bool = False

    @property
    def tokens_wanted(self) -> int:
        """How many steps to allow for writing the string."""
        if self.max_length is None:
            return max(self.min_length, _USUAL_TOKENS)
        return _BYTES_OF_A_CHAR * self.max_length + _BYTES_OF_AN_ESCAPE

    @property
    def tokens_needed(self) -> int:
        """How many steps it takes to end the string validly, once it is told to."""
        return self.min_length + _STEPS_TO_CLOSE


class _Allowed(NamedTuple):
    n_chars: Tensor  # [V] uint8: what each token adds, or _BANNED
    cheapest: int
    leaving: Tensor | None  # the tokens whose probability goes to `cheapest`, which then closes


class StringGrammar:
    """Holds where each token leads from each state, and how many characters it begins."""

    def __init__(self, tokenizer: Any, vocab: int, eos_token_ids: Sequence[int]) -> None:
        pieces = token_bytes(tokenizer, vocab)
        ends = [token for token in eos_token_ids if token < vocab]
        special = [t for t, added in tokenizer.added_tokens_decoder.items() if added.special]
        for token in {*special, *tokenizer.all_special_ids, *ends} & {*range(vocab)}:
            pieces[token] = b""
        self.token_of = {piece.decode(): t for t, piece in enumerate(pieces) if piece in _CLOSERS}
        self.leads_to, self.n_chars = _run_through(pieces)
        self._leaving = ends + [t for t, piece in enumerate(pieces) if piece[:1] in (b'"', b"\n")]
        self._longest_closer = int(self.n_chars[_BETWEEN, self._closes(_BETWEEN, ",}")].max())
        self._allowed: dict[tuple[Any, ...], _Allowed] = {}

    def restrict(self, state: "InString", scores: Tensor) -> None:
        """Rules out the tokens that would spoil the string, in one row `[V]`."""
        spec = state.field.spec
        lacking = min(max(0, spec.min_length - state.n_chars), self._longest_closer + 1)
        lateness = state.steps_left < _BYTES_OF_AN_ESCAPE, state.steps_left <= 0
        key = state.syntax, state.field.trail, lacking, *lateness, scores.device
        if key not in self._allowed:
            self._allowed[key] = self._tabulate(*key)
        n_chars, cheapest, leaving = self._allowed[key]
        # Something stays allowed, even if an earlier processor has ruled everything out.
        least = scores[cheapest] if leaving is None else scores[leaving].logsumexp(0)
        least = least.nan_to_num(FLOOR, 0.0, FLOOR)
        room = math.inf if spec.max_length is None else spec.max_length - state.n_chars
        scores.masked_fill_(n_chars > min(room, _BANNED - 1), -math.inf)[cheapest] = least

    def _closes(self, syntax: int, trails: str) -> np.ndarray:
        return np.isin(self.leads_to[syntax], [_CLOSED, *map(_NUMBER.__getitem__, trails)])

    def _tabulate(
        self,
        syntax: int,
        trail: str,
        lacking: int,
        is_late: bool,
        is_due: bool,
        device: torch.device,
    ) -> _Allowed:
        """Works out which tokens are allowed in one situation, for `restrict` to cache."""
        leads_to, n_chars = self.leads_to[syntax], self.n_chars[syntax]
        may_close, goes_on = syntax == _BETWEEN and not lacking, leads_to < _CLOSED
        if is_late:  # no character is begun that there may be no steps to finish
            goes_on &= ((leads_to == _BETWEEN) | (n_chars == 0)) & (not (may_close and is_due))
        is_allowed = goes_on | (self._closes(syntax, trail) & (n_chars >= lacking))
        counts = torch.tensor(np.where(is_allowed, n_chars, _BANNED), device=device)
        if not may_close:
            return _Allowed(counts, int(counts.argmin()), None)
        # A model that would stop, break the line or close in another way has finished the string.
        closer = self.token_of.get('"' + trail, self.token_of['"'])
        leaving = [closer, *(token for token in self._leaving if not is_allowed[token])]
        return _Allowed(counts, closer, torch.tensor(leaving, device=device))


class StringField(NamedTuple):
    """The state after a string's opening quote.

    Attributes:
        trail: the comma or the brace that follows the closing quote.
        steps_needed: the most steps from here to the sequence's end, if all strings end at once.
        steps_wanted: by this string and the later ones.
    """

    grammar: StringGrammar
    spec: StringSpec
    trail: str
    then: State
    steps_needed: int
    steps_wanted: int

    def after(self, token: int) -> State:
        return self.opened(None).after(token)

    def opened(self, steps_left: int | None) -> "InString":
        """Gives the string its share of the call's steps, so that the object always ends."""
        wanted = self.spec.tokens_wanted
        if steps_left is None:
            return InString(self, wanted)
        return InString(
            self, (steps_left - self.steps_needed) * wanted // max(1, self.steps_wanted)
        )


class InString(NamedTuple):
    """A row that is writing a string."""

    field: StringField
    steps_left: int
    syntax: int = _BETWEEN
    n_chars: int = 0

    @property
    def is_hurried(self) -> bool:
        return self.steps_left <= 0 and self.n_chars != self.field.spec.max_length

    def after(self, token: int) -> State:
        field, grammar = self.field, self.field.grammar
        syntax = grammar.leads_to.item(self.syntax, token)
        n_chars = self.n_chars + grammar.n_chars.item(self.syntax, token)
        if syntax < _CLOSED:
            return InString(field, self.steps_left - 1, syntax, n_chars)
        if syntax == _CLOSED:
            return fixed((grammar.token_of[field.trail],), field.then)
        return field.then if syntax == _NUMBER[field.trail] else End.ASTRAY


def _run_through(pieces: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Runs every token through the grammar, from each state inside a string.

    It gives two arrays `[states, V]`: the state after the token, and the characters that it begins.
    """
    by_byte = np.full((len(_GRAMMAR), 256), _INVALID, np.uint8)
    for name, edges in _GRAMMAR.items():
        for values, target in edges:
            by_byte[_NUMBER[name], list(values)] = _NUMBER[target]
    states = np.tile(np.arange(len(_INSIDE), dtype=np.uint8), (len(pieces), 1))
    n_chars = np.zeros(states.shape, np.int32)
    for tokens, values in byte_columns(pieces):
        n_chars[tokens] += (states[tokens] == _BETWEEN) & (values != ord('"'))
        states[tokens] = by_byte[states[tokens], values]
    states[[not piece for piece in pieces]] = _INVALID
    return states.T.copy(), n_chars.clip(max=_BANNED).astype(np.uint8).T.copy()
