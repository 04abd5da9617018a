"""A JSON object with labelled fields, as tokens: `{"tone": "calm", "stars": 3}`."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from semkernel._utils.iteration import common_start
from semkernel.generation.automaton import State
from semkernel.scoring.labels import plain
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import TextEncoder
from semkernel.scoring.trie import Tokens

Value = str | bool | int | float | None
Values = Sequence[Value] | Mapping[Value, str | Sequence[str]]


class FieldSpellings(Spellings):
    """A field's labels, spelled where they stand, since tokens merge with the quotes around them.

    Other cases and words count for a label as they do elsewhere, but only the label is written.

    Attributes:
        values: the labels as they were given.
        scaffold: the tokens up to the label, which all labels share.
        written: for each label, the tokens from there through the comma or the brace.
    """

    def __init__(
        self, tokenizer: Any, key: str, values: Values, vocab: int, is_first: bool, is_last: bool
    ) -> None:
        if isinstance(values, (str, bytes, set)) or not isinstance(values, Iterable):
            raise TypeError(
                f"labels must be a list of values or a mapping to words, got {values!r}"
            )
        self.values, self.tokenizer, self.vocab = list(values), tokenizer, vocab
        checked = [_checked(value) for value in self.values]
        self._names = [each if isinstance(each, str) else json.dumps(each) for each in checked]
        self._quotes = ['"' * isinstance(each, str) for each in checked]
        if len(set(self._names)) < len(self._names):
            twice = max(self._names, key=self._names.count)
            raise ValueError(f"the label {twice!r} is given twice")

        self._context = "" if is_first else ","
        self._lead = ("{" if is_first else ", ") + f'"{_escaped(key)}": '
        self._trail = "}" if is_last else ","
        encoder = TextEncoder(tokenizer)
        whole = [self._checked_tokens(encoder, label) for label in range(len(checked))]
        lead = self._encode(encoder, self._lead + '"' * all(self._quotes))
        self.scaffold: Tokens = tuple(common_start([lead, *whole]))
        self.written = [tokens[len(self.scaffold) :] for tokens in whole]

        others = list(values.values()) if isinstance(values, Mapping) else [()] * len(checked)
        words = [list(each) if isinstance(each, (list, tuple)) else [each] for each in others]
        labels = {name: [name, *each] for name, each in zip(self._names, words, strict=True)}
        super().__init__(tokenizer, labels, vocab, added=())  # JSON holds text

    def states(self, field: int, then: State) -> State:
        """The first of the states that write this field, and lead to `then`."""
        start = State(vote=field)
        for label, tokens in enumerate(self.written):
            state, node = start, self.root
            for token in tokens[:-1]:
                state = _offer(state, token, State(), ends_a_label=node.label == label)
                node = node.children.get(token, self.root)
            _offer(state, tokens[-1], then, ends_a_label=node.label == label)
        for token in reversed(self.scaffold):
            start = State({token: start}, [token])
        return start

    def _sequences(self, encoder: TextEncoder, word: str, label: int) -> Iterator[Tokens]:
        """Up to the word's end: a model may close a value in more ways than ours."""
        name, quote = self._names[label], self._quotes[label]
        word = name if word == name.strip() else word  # words lose the spaces around them
        text = self._lead + quote + _escaped(word)
        tokens = self._encode(encoder, text + quote + self._trail)
        if tokens[: len(self.scaffold)] == self.scaffold and self._can_write(tokens):
            while self._decode(encoder, tokens[:-1]).startswith(text):
                tokens = tokens[:-1]
            yield tokens[len(self.scaffold) :]

    def _checked_tokens(self, encoder: TextEncoder, label: int) -> Tokens:
        quote = self._quotes[label]
        text = self._lead + quote + _escaped(self._names[label]) + quote + self._trail
        tokens = self._encode(encoder, text)
        if not self._can_write(tokens) or self._decode(encoder, tokens) != text:
            raise ValueError(f"the model's tokenizer cannot write {text!r}")
        return tokens

    def _can_write(self, tokens: Tokens) -> bool:
        return self.tokenizer.unk_token_id not in tokens and max(tokens) < self.vocab

    def _encode(self, encoder: TextEncoder, text: str) -> Tokens:
        """Without the comma that it begins with, which the field before has written."""
        return tuple(encoder.encode(text)[len(encoder.encode(self._context)) :])

    def _decode(self, encoder: TextEncoder, tokens: Tokens) -> str:
        ids = [*encoder.encode(self._context), *tokens]
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)).lstrip(" ")


def _offer(state: State, token: int, target: State, ends_a_label: bool) -> State:
    if token not in state.edges:
        state.edges[token] = target
        if state.vote is None:
            state.offered.insert(0 if ends_a_label else len(state.offered), token)
            state.takes_rest |= ends_a_label
    return state.edges[token]


def _checked(value: Any) -> Value:
    value = plain(value)
    if not isinstance(value, Value):
        raise TypeError(f"labels must be strings, numbers, booleans or None, got {value!r}")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no number {value}")
    return value


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
