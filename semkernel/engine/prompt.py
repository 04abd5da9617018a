"""The prompt around each text, and its tokens."""

import copy
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from semkernel.engine import chat
from semkernel.engine.records import BRACES, Record, under_names
from semkernel.engine.wording import Wording
from semkernel.errors import InputError
from semkernel.scoring.text import Span, TextEncoder, special_tokens_around

# Private-use characters hold users' strings' places while the chat template is applied.
_PLACEHOLDER = re.compile("\ue000([^\ue000\ue001]+)\ue001")


class Encoded(NamedTuple):
    """A prompt with as much of a text as fits."""

    string: str
    ids: list[int]
    truncated: bool
    types: Sequence[int] = ()  # of the tokens, for a model such as BERT


class Prompt:
    """A wording with places for a text or a record's fields, which it cuts to `limit` tokens.

    Args:
        labels: what `{labels}` lists.
        added: the labels that are shown as a token that was added to the tokenizer.
        literals: what stands in some other braces, whatever fields a record has.
        takes_question: whether a record's field `question` replaces the wording's.
    """

    def __init__(
        self,
        wording: Wording,
        tokenizer: Any,
        encoder_decoder: bool,
        limit: int,
        labels: Sequence[str] = (),
        added: Iterable[str] = (),
        literals: Mapping[str, str] | None = None,
        takes_question: bool = False,
    ) -> None:
        self.wording, self._encoder, self._limit = wording, TextEncoder(tokenizer), limit
        # Our own placeholders begin with a space, which no field's name does.
        shown = {f" label{number}": word for number, word in enumerate(labels)}
        self._added, self._values = list(added), {**(literals or {}), **shown}
        filled = {"labels": ", ".join(map(_hold, shown)), "examples": ""}
        for number, (text, answer) in enumerate(wording.examples):
            self._values |= {f" text{number}": text, f" answer{number}": answer}
            start = wording.answer_start or "Label:"
            example = f"Text: {_hold(f' text{number}')}\n{start} {_hold(f' answer{number}')}\n\n"
            filled["examples"] += example
        content = wording.template
        if not takes_question:
            content = content.replace("{question}", wording.question)
        content = BRACES.sub(lambda m: filled.get(m[1], _hold(m[1])), content)

        self._before: list[int] = []
        self._after: list[int] = []
        system, start = wording.system, wording.answer_start
        if wording.chat:  # the template brings its own BOS
            content = chat.apply(tokenizer, system, content, wording.lead, start)
        else:
            content = chat.after_system(system, content)
            self._before, after = special_tokens_around(tokenizer)
            if encoder_decoder:
                self._after = after
            elif start:
                content += "\n" + start
        # A label's first token brings its own space.
        self._pieces = _PLACEHOLDER.split(content.rstrip(" "))

    @property
    def start(self) -> str:
        """The prompt's fixed words, up to the first place that is filled in."""
        return str(self._pieces[0])

    def about(self, label: str, limit: int | None = None) -> "Prompt":
        """Gives a copy with `{label}` filled in, which is never cut."""
        other = copy.copy(self)
        other._values = self._values | {"label": label}
        other._limit = self._limit if limit is None else limit
        return other

    def listing(self, labels: Sequence[str]) -> "Prompt":
        """Gives a copy whose `{labels}` lists as many other labels."""
        other = copy.copy(self)
        other._values = self._values | {f" label{n}": word for n, word in enumerate(labels)}
        return other

    def room(self) -> int:
        """Counts the tokens that are left for a text."""
        return self._limit - len(self._encode("").ids)

    def check_room(self, advice: str) -> None:
        """Refuses a prompt that leaves no room for a text."""
        if (room := self.room()) <= 0:
            raise InputError(
                f"the prompt takes {self._limit - room} tokens before any text, and only "
                f"{self._limit} fit; {advice}, or a model with a longer context"
            )

    def encode(self, text: str) -> Encoded:
        """Fills the prompt in, and cuts the ends off the longest fields until it fits."""
        found, kept = self._encode(text), text
        while (excess := len(found.ids) - self._limit) > 0 and kept:
            if isinstance(kept, Record):
                assert isinstance(text, Record)
                kept = self._levelled(kept, excess) or self._merged(text, kept)
            else:
                starts = self._token_starts(kept)
                end = starts[-excess] if excess < len(starts) else len(kept) // 2
                kept = kept[: min(end, len(kept) - 1)]
            found = self._encode(kept)._replace(truncated=True)
        return found

    def _levelled(self, record: Record, excess: int) -> Record | None:
        """Cuts the longest fields to one length. None if each is down to a token already."""
        uses = Counter(name for name in self._pieces[1::2] if name != "text")
        uses.update(record.shown * self._pieces[1::2].count("text"))
        tokens = {name: self._token_starts(value) for name, value in record.fields.items()}
        most = _level([len(tokens[name]) for name in uses.elements() if name in tokens], excess)
        cut = {
            name: record.fields[name][: max(1, starts[most])]
            for name, starts in tokens.items()
            if len(starts) > most
        }
        shorter = Record.of(record.fields | cut, record.shown)
        return None if shorter.fields == record.fields else shorter

    def _merged(self, whole: Record, kept: Record) -> Record:
        """Joins the fields in `{text}`, whose names alone are too long, so as to cut their end."""
        if len(kept.shown) < 2:
            raise InputError(
                f"the prompt has no room for a word of each of {len(kept.fields)} fields in "
                f"{self._limit} tokens; show fewer, or allow a longer prompt"
            )
        merged = under_names({name: whole.fields[name] for name in whole.shown})
        return Record.of(whole.fields | {" shown": merged}, [" shown"])

    def _token_starts(self, text: str) -> list[int]:
        return [start for start, _ in self._encoder.tokenise(text).offsets]

    def _encode(self, text: str) -> Encoded:
        """Fills the prompt in and tokenises it, uncut. Users' text never becomes markup."""
        fields, shown = {}, {"text": text}
        if isinstance(text, Record):
            fields, shown = text.fields, {name: text.fields[name] for name in text.shown}
        question = self.wording.question.replace("{label}", self._values.get("label", ""))
        values = {"question": question} | fields | self._values | {"text": under_names(shown)}
        string, untrusted = self._pieces[0], []
        for name, literal in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            value = values.get(name, written := f"{{{name}}}")
            if name == "text" and len(shown) > 1 and string.endswith(": "):
                string = string[:-1] + "\n"  # so that the first name, too, begins a line
            # A label that is an added token is shown as that token. In a text it stays text.
            is_label = name in self._values and name.startswith(("label", " label", " answer"))
            own = next(filter(value.startswith, self._added), "") if is_label else ""
            if value != written:
                untrusted.append(Span(len(string) + len(own), len(string) + len(value)))
            string += value + literal
        ids = [*self._before, *self._encoder.encode(string, untrusted), *self._after]
        return Encoded(string, ids, truncated=False)


def _level(lengths: Sequence[int], excess: int) -> int:
    """Finds the greatest length, from 1, to which cutting the fields saves `excess` tokens."""

    def saves_too_little(most: int) -> bool:
        return sum(max(0, length - most) for length in lengths) < excess

    return max(1, bisect(range(max(lengths, default=0)), False, key=saves_too_little) - 1)


def _hold(name: str) -> str:
    """Gives the placeholder for a value that is filled in later."""
    return f"\ue000{name}\ue001"
