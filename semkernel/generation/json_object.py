"""A JSON object's fields as tokens: `{"tone": "calm", "stars": 3, "why": "…"}`."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from semkernel._utils.iteration import common_start
from semkernel.generation.json_string import StringField, StringGrammar, StringSpec
from semkernel.generation.states import End, Undecided, Way, fixed
from semkernel.scoring.labels import plain
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import TextEncoder
from semkernel.scoring.trie import Tokens

Value = str | bool | int | float | None
Values = Iterable[Value | Enum] | Mapping[Any, str | Sequence[str]]
# The labels of an optional string. The first is spelled by the opening quote.
STRING_OR_NULL: Any = (str, None)


class FieldText:
    """Tokenises a field where it stands, since tokens merge with the quotes around them.

    Attributes:
        lead: the text before the value.
        trail: the comma or the brace after it.
    """

    def __init__(self, tokenizer: Any, key: str, vocab: int, is_first: bool, is_last: bool) -> None:
        self.tokenizer, self.vocab, self._encoder = tokenizer, vocab, TextEncoder(tokenizer)
        self._context = self._encoder.encode("" if is_first else ",")
        self.lead = ("{" if is_first else ", ") + f'"{_escaped(key)}": '
        self.trail = "}" if is_last else ","

    def encode(self, value: str) -> Tokens:
        """The lead and this text, without the comma that the field before has written."""
        return tuple(self._encoder.encode(self.lead + value)[len(self._context) :])

    def checked(self, value: str) -> Tokens:
        """Encodes a value that is to be written, and raises if the tokenizer cannot write it."""
        tokens = self.encode(value)
        if not self.can_write(tokens) or self.decode(tokens) != self.lead + value:
            raise ValueError(f"the model's tokenizer cannot write {self.lead + value!r}")
        return tokens

    def decode(self, tokens: Tokens) -> str:
        ids = [*self._context, *tokens]
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)).lstrip(" ")

    def can_write(self, tokens: Tokens) -> bool:
        return self.tokenizer.unk_token_id not in tokens and max(tokens) < self.vocab


class FieldSpellings(Spellings):
    """A field's labels. Other cases and words count for a label, but only the label is written.

    Attributes:
        values: the labels as they were given.
        scaffold: the tokens up to the label, which all labels share.
        written: for each label, the tokens from there through the comma or the brace.
    """

    def __init__(self, text: FieldText, values: Values) -> None:
        if isinstance(values, (str, bytes, set)) or not isinstance(values, Iterable):
            raise TypeError(
                f"labels must be a list of values or a mapping to words, got {values!r}"
            )
        self.values, self._text = list(values), text
        self._is_open = [values is STRING_OR_NULL and value is str for value in self.values]
        checked = ["text", None] if any(self._is_open) else list(map(_checked, self.values))
        self._names = [each if isinstance(each, str) else json.dumps(each) for each in checked]
        self._quotes = ['"' * isinstance(each, str) for each in checked]
        if len(set(self._names)) < len(self._names):
            twice = max(self._names, key=self._names.count)
            raise ValueError(f"the label {twice!r} is given twice")

        whole = [
            text.checked('"' if is_open else json.dumps(value, ensure_ascii=False) + text.trail)
            for value, is_open in zip(checked, self._is_open, strict=True)
        ]
        self.scaffold: Tokens = tuple(common_start([text.encode('"' * all(self._quotes)), *whole]))
        self.written = [tokens[len(self.scaffold) :] for tokens in whole]

        others = list(values.values()) if isinstance(values, Mapping) else [()] * len(checked)
        words = [list(each) if isinstance(each, (list, tuple)) else [each] for each in others]
        labels = {name: [name, *each] for name, each in zip(self._names, words, strict=True)}
        super().__init__(text.tokenizer, labels, text.vocab, added=())  # JSON holds text

    def _sequences(self, encoder: TextEncoder, word: str, label: int) -> Iterator[Tokens]:
        """Yields a word's tokens without what closes it, as a model may close it otherwise."""
        text, name, quote = self._text, self._names[label], self._quotes[label]
        if self._is_open[label]:
            yield self.written[label]
            return
        word = name if word == name.strip() else word  # words lose the spaces around them
        value = quote + _escaped(word)
        tokens = text.encode(value + quote + text.trail)
        if tokens[: len(self.scaffold)] == self.scaffold and text.can_write(tokens):
            while text.decode(tokens[:-1]).startswith(text.lead + value):
                tokens = tokens[:-1]
            yield tokens[len(self.scaffold) :]


class JsonObject:
    """Joins the fields into one chain of states.

    Attributes:
        spellings: by key, for the fields that have labels. Their order numbers the fields.
    """

    def __init__(
        self, tokenizer: Any, fields: Mapping[str, Any], vocab: int, eos_token_ids: Sequence[int]
    ) -> None:
        self.spellings: dict[str, FieldSpellings] = {}
        texts, scaffolds = {}, {}
        for index, (key, field) in enumerate(fields.items()):
            texts[key] = FieldText(tokenizer, key, vocab, index == 0, index == len(fields) - 1)
            try:
                if isinstance(field, StringSpec) and not field.is_optional:
                    texts[key].checked('""' + texts[key].trail)
                    scaffolds[key] = texts[key].checked('"')
                else:
                    values = STRING_OR_NULL if isinstance(field, StringSpec) else field
                    self.spellings[key] = FieldSpellings(texts[key], values)
                    scaffolds[key] = self.spellings[key].scaffold
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"field {key!r}: {error}") from error

        # From the end, since each state names the next, and a string must leave steps for the rest.
        state, needed, wanted, grammar = fixed((eos_token_ids[0],), End.DONE), 1, 0, None
        for key, field in reversed(list(fields.items())):
            then = state
            if isinstance(field, StringSpec):
                grammar = grammar or StringGrammar(tokenizer, vocab, eos_token_ids)
                needed, wanted = needed + field.tokens_needed, wanted + field.tokens_wanted
                state = StringField(grammar, field, texts[key].trail, then, needed, wanted)
            if spellings := self.spellings.get(key):
                ways = [
                    Way(tokens, state if spellings.values[label] is str else then, label)
                    for label, tokens in enumerate(spellings.written)
                ]
                state = Undecided(list(self.spellings).index(key), [ways])
                needed += max(map(len, spellings.written))
            state, needed = fixed(scaffolds[key], state), needed + len(scaffolds[key])
        self.start, self.max_new_tokens = state, needed + wanted
        self.has_strings = grammar is not None


def _checked(value: Any) -> Value:
    value = plain(value.value if isinstance(value, Enum) else value)
    if not isinstance(value, Value):
        raise TypeError(f"labels must be strings, numbers, booleans or None, got {value!r}")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no number {value}")
    return value


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
