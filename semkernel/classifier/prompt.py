"""The prompt around each text, and its tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from semkernel.classifier import chat
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import Span, TextEncoder

OneOrMore = str | Sequence[str]

DEFAULT_QUESTION = "Which label fits the text best?"
DEFAULT_TEMPLATE = "{question} Answer with one of these labels: {labels}.\n\n{examples}Text: {text}"
MULTI_LABEL_QUESTION = 'Does the label "{label}" fit the text?'
MULTI_LABEL_TEMPLATE = "{examples}Text: {text}\n\n{question} Answer yes or no."

FIELD = re.compile(r"\{(question|labels|label|examples|text)\}")
# Private-use characters hold users' strings' places while the chat template is applied.
_PLACEHOLDER = re.compile("\ue000(\\w+)\ue001")


@dataclass(frozen=True)
class Wording:
    """Everything that the user can choose about the prompt, with the defaults filled in."""

    template: str
    question: str
    answer_start: str
    examples: tuple[tuple[str, str], ...]
    chat: bool

    @classmethod
    def choose(
        cls,
        template: str | None,
        question: str | None,
        answer_start: str | None,
        examples: Sequence[tuple[str, str]],
        chat: bool,
        multi_label: bool,
    ) -> "Wording":
        default_template = MULTI_LABEL_TEMPLATE if multi_label else DEFAULT_TEMPLATE
        if answer_start is None:
            # A template that ends in a colon has started the answer itself.
            started = template is not None and not chat and not template.endswith("{text}")
            answer_start = "" if started else "Answer:" if multi_label else "Label:"
        return cls(
            template=default_template if template is None else template,
            question=question or (MULTI_LABEL_QUESTION if multi_label else DEFAULT_QUESTION),
            answer_start=answer_start,
            examples=tuple(examples),
            chat=chat,
        )


class Given(NamedTuple):
    """One of the user's prompts. None stands for the default."""

    template: str | None
    answer_start: str | None


def checked_templates(
    template: OneOrMore | None,
    answer_start: OneOrMore | None,
    question: str | None,
    has_examples: bool,
    has_descriptions: bool,
    multi_label: bool,
) -> list[Given]:
    templates, starts = _listed("template", template), _listed("answer_start", answer_start)
    if len(starts) not in (1, len(templates)):
        raise InputError(
            f"give one answer_start, or one for each template; got {len(starts)} for "
            f"{len(templates)}"
        )
    default = MULTI_LABEL_TEMPLATE if multi_label else DEFAULT_TEMPLATE
    filled = [default if each is None else each for each in templates]
    for each in filled:
        if each.count("{text}") != 1:
            raise InputError(f"template must contain {{text}} exactly once, got {each!r}")
        asked = each.replace("{question}", question or MULTI_LABEL_QUESTION)
        if multi_label and "{label}" not in asked:
            raise InputError("with multi_label, the question or the template must contain {label}")
    for field, is_given in (("question", question is not None), ("examples", has_examples)):
        if is_given and not any(f"{{{field}}}" in each for each in filled):
            raise InputError(f"{field} given, but the template has no {{{field}}} to hold it")
    if has_descriptions and not multi_label and not any("{labels}" in each for each in filled):
        raise InputError("descriptions given, but the template has no {labels} to hold them")
    return [Given(*pair) for pair in zip(templates, cycle(starts))]


def checked_examples(examples: Any, labels: LabelSet, multi_label: bool) -> list[tuple[str, str]]:
    """Each example with the word that the model should answer with."""
    pairs = list(examples.items() if isinstance(examples, Mapping) else examples)
    if pairs and multi_label:
        raise InputError("examples do not go with multi_label; write them into the template")
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise TypeError("examples must be pairs of a text and its label")
    if wrong := [text for text, _ in pairs if not isinstance(text, str)]:
        raise TypeError(f"an example's text must be a string, got {wrong[0]!r}")
    first_words = [each[0] for each in labels.words.values()]

    def word_for(label: Any) -> str:
        is_a_word = isinstance(label, str) and label in first_words and label not in labels.names
        return label if is_a_word else first_words[labels.index(label)]

    return [(text, word_for(label)) for text, label in pairs]


def checked_descriptions(
    descriptions: Mapping[Any, str] | None, labels: LabelSet
) -> dict[str, str]:
    """By the labels' names, each on one line."""
    if not isinstance(descriptions, Mapping | None):
        raise TypeError(f"descriptions must map labels to strings, got {descriptions!r}")
    found = {}
    for label, text in (descriptions or {}).items():
        if not isinstance(text, str):
            raise TypeError(f"the description of {label!r} must be a string, got {text!r}")
        found[labels.names[labels.index(label)]] = " ".join(text.split())
    return {name: found[name] for name in labels.names if found.get(name)}


def shown_labels(labels: LabelSet, descriptions: dict[str, str]) -> list[str]:
    """A prompt has each label's first word, and then its description."""
    return [
        f"{words[0]} ({descriptions[name]})" if name in descriptions else words[0]
        for name, words in labels.words.items()
    ]


def _listed(name: str, given: OneOrMore | None) -> Sequence[str | None]:
    if given is None or isinstance(given, str):
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(each, str) for each in given):
        raise TypeError(f"{name} must be a string or a list of strings, got {given!r}")
    if not given:
        raise InputError(f"{name} is an empty list")
    return given


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool


class _Fitted(NamedTuple):
    text: str  # as much of it as fits
    ids: list[int]


class _Filled(NamedTuple):
    prompt: str
    untrusted: list[Span]  # where users' strings lie in it


class Prompt:
    """With `follows_markup` it leads past a reasoning model's thought or channel to the answer.

    Classifiers saved before version 3 were fitted without that, and so keep doing without.
    """

    def __init__(
        self,
        wording: Wording,
        words: Sequence[str],
        spellings: Spellings,
        encoder_decoder: bool,
        limit: int,
        follows_markup: bool,
    ) -> None:
        tokenizer, self._added = spellings.tokenizer, list(spellings.added)
        self.wording, self._encoder, self._limit = wording, TextEncoder(tokenizer), limit
        self._values = {f"label{number}": word for number, word in enumerate(words)}
        labels = ", ".join(map(_hold, self._values))
        examples = ""
        for number, (text, answer) in enumerate(wording.examples):
            self._values |= {f"text{number}": text, f"answer{number}": answer}
            lead = wording.answer_start or "Label:"
            examples += f"Text: {_hold(f'text{number}')}\n{lead} {_hold(f'answer{number}')}\n\n"
        content = wording.template.replace("{question}", wording.question)
        filled = {"examples": examples, "labels": labels}
        content = FIELD.sub(lambda m: filled.get(m[1], _hold(m[1])), content)

        self._before: list[int] = []
        self._after: list[int] = []
        if wording.chat:  # the template brings its own BOS
            asked, start = chat.generation_prompt(tokenizer, content), wording.answer_start
            lead = chat.lead_to_answer(tokenizer, content, asked, start) if follows_markup else ""
            content = asked + lead + start
        else:
            self._before, after = _special_tokens_around(tokenizer)
            if encoder_decoder:
                self._after = after
            elif wording.answer_start:
                content += "\n" + wording.answer_start
        # A label's first token brings its own space.
        self._pieces = _PLACEHOLDER.split(content.rstrip(" "))

        if (length := len(self._ids("", max(words, key=len)))) >= limit:
            raise InputError(
                f"the prompt takes {length} tokens before any text, and only {limit} fit; "
                "use fewer labels or examples, or a model with a longer context"
            )

    def render(self, text: str, label: str = "") -> str:
        return self._fill(self._fitting(text, label).text, label).prompt

    def encode(self, text: str, label: str = "") -> Encoded:
        kept, ids = self._fitting(text, label)
        return Encoded(ids, truncated=len(kept) < len(text))

    def _fitting(self, text: str, label: str) -> _Fitted:
        """Cut the end off the text, and nothing else, until the prompt fits."""
        while (excess := len(ids := self._ids(text, label)) - self._limit) > 0 and text:
            offsets = self._encoder.with_offsets(text).offsets
            end = Span(*offsets[-excess]).start if excess < len(offsets) else len(text) // 2
            text = text[: min(end, len(text) - 1)]
        return _Fitted(text, ids)

    def _ids(self, text: str, label: str) -> list[int]:
        return [*self._before, *self._encoder.encode(*self._fill(text, label)), *self._after]

    def _fill(self, text: str, label: str) -> _Filled:
        values = self._values | {"text": text, "label": label}
        string, spans = self._pieces[0], []
        for name, literal in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            value = values.get(name, f"{{{name}}}")
            # A label that is an added token is shown as that token. In a text it stays text.
            own = () if name.startswith("text") else filter(value.startswith, self._added)
            spans.append(Span(len(string) + len(next(iter(own), "")), len(string) + len(value)))
            string += value + literal
        return _Filled(string, spans)


def _hold(name: str) -> str:
    return f"\ue000{name}\ue001"


def _special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoding["input_ids"], encoding["special_tokens_mask"]
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]
