"""Typed questions in the System One format: reading one, wording it, and shaping its answer."""

import copy
import difflib
import json
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from semkernel.engine.records import as_text
from semkernel.errors import InputError
from semkernel.scoring.label_texts import as_listed, as_prose
from semkernel.scoring.labels import MAX_LABELS, MAX_WORD_LENGTH, fold, name_of, says_nothing

Questions = Mapping[Any, Any]
Answer = dict[str, Any]

_TYPES, _KEYS = ("noul", "choice", "score"), ("type", "instructions", "criteria")
_YES, _NO = ("true", "yes"), ("false", "no")
_LISTS = list, tuple, range
_WORDS_SCORED = range(3, 7)  # of a long option: the fewest that tell it from the others


class Worded(NamedTuple):
    """A question as the model gets it."""

    text: str  # what follows the state
    words: tuple[str, ...]  # what the model says for each option, in the question's order
    is_in_own_words: bool = True


class Option(NamedTuple):
    """One of the answers that a question allows."""

    key: Any  # in the answer
    name: str
    description: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.description}" if self.description else self.name


@dataclass(frozen=True)
class TypedQuestion:
    """A checked noul, choice or score. Those that the model would read alike are equal."""

    type: str
    instructions: str
    options: tuple[Option, ...]
    criteria: Any = field(compare=False)  # as they were given

    @classmethod
    def of(cls, given: Any) -> "TypedQuestion":
        """Reads a mapping, or a Pydantic model such as typesafe-sdk's `Choice`."""
        given = given.model_dump() if hasattr(given, "model_dump") else given
        if not isinstance(given, Mapping):
            raise InputError(f"expected a mapping with {', '.join(_KEYS)}, got {given!r}")
        for key in given:
            _check_among("key", key, _KEYS)
        _check_among("type", kind := given.get("type"), _TYPES)
        read = {"noul": _yes_and_no, "choice": _choices, "score": _levels}[str(kind)]
        options = read(criteria := given.get("criteria"))
        if not 1 <= len(options) <= MAX_LABELS:
            raise InputError(f"criteria must number 1 to {MAX_LABELS}, got {len(options)}")
        return cls(str(kind), as_text(given.get("instructions")), tuple(options), criteria)

    @property
    def labels(self) -> list[Any]:
        return [option.key for option in self.options]

    @property
    def is_yes_or_no(self) -> bool:
        """Whether the options are yes and no, which are asked in one way whatever the type."""
        return sorted(fold(option.name) for option in self.options) == ["no", "yes"]

    def in_own_words(self) -> Worded | None:
        """Words it to be answered by an option's first words, if those tell the options apart."""
        if self.is_yes_or_no:
            words = tuple(fold(option.name) for option in self.options)
            explained = [o for o in self.options if fold(o.description) not in ("", fold(o.name))]
            meanings = sorted((f"{fold(o.name)}: {o.description}" for o in explained), reverse=True)
            return Worded(self.followed_by([*meanings, "Answer yes or no."]), words)
        for n_words in _WORDS_SCORED:
            words = tuple(" ".join(option.name.split()[:n_words]) for option in self.options)
            if len({*map(fold, words)}) == len(words) and max(map(len, words)) <= MAX_WORD_LENGTH:
                return Worded(self.listing(self._listed()), words)
        return None

    def listing(self, options: Sequence[Option]) -> str:
        """Words it with these options, to be answered in their own words."""
        return self.followed_by(
            ["Options:", *(f"- {x}" for x in options), "Answer with one option."]
        )

    def texts_of_choices(self) -> list[list[str]]:
        """Gives the texts that say what each option of a choice means, if all have any."""
        if self.type != "choice" or self.is_yes_or_no or len(self.options) < 2:
            return []
        are_codes = says_nothing((each.name for each in self.options), has_question=False)
        texts = [
            [as_prose(name)] * (not are_codes) + [meaning] * bool(meaning)
            for _, name, meaning in self.options
        ]
        return texts if all(texts) else []

    def in_letters(self) -> Worded:
        """Words it to be answered by a letter, or past 26 options by a number."""
        listed, are_few = self._listed(), len(self.options) <= 26
        marks = string.ascii_uppercase if are_few else map(str, range(1, len(listed) + 1))
        mark_of = dict(zip(listed, marks, strict=False))
        lines = [f"{mark}. {option}" for option, mark in mark_of.items()]
        request = f"Answer with the {'letter' if are_few else 'number'} of one option."
        words = tuple(mark_of[option] for option in self.options)
        return Worded(self.followed_by(["Options:", *lines, request]), words, False)

    def answer(self, probs: Sequence[float]) -> Answer:
        """Shapes the options' probabilities into the format's answer."""
        if self.type == "noul":
            return {"type": "noul", "noul": probs[1]}
        by_key = dict(zip(self.labels, probs, strict=True))
        # Of equals the first listed, so that the order of a choice's criteria never matters.
        best = max(self._listed(), key=lambda option: by_key[option.key]).key
        if self.type == "choice":
            found = {"choice": best, "probabilities": by_key}
            error, by_chance = 1 - by_key[best], 1 - 1 / len(probs)
        else:
            levels = [x if isinstance(x, str | dict | list) else as_text(x) for x in self.criteria]
            found = {
                "score": sum(level * p for level, p in by_key.items()),
                "probabilities": {str(level): p for level, p in by_key.items()},
                "legend": {str(level): copy.deepcopy(x) for level, x in enumerate(levels)},
            }
            error = sum(abs(level - best) * p for level, p in by_key.items())
            by_chance = sum(abs(level - (len(probs) - 1) / 2) for level in by_key) / len(probs)
        # 1 for certainty and 0 for even probabilities, as the format's other servers have it.
        confidence = max(0.0, 1 - error / by_chance) if by_chance else 1.0
        return {"type": self.type, **found, "confidence": confidence}

    def followed_by(self, lines: list[str]) -> str:
        """Writes the instructions, if there are any, and then these lines."""
        asked = [f"Question: {self.instructions}"] if self.instructions else []
        return "\n".join(asked + lines)

    def _listed(self) -> list[Option]:
        """Orders the options. Choices are sorted, so that no given order can sway the model."""
        if self.type != "choice":
            return list(self.options)
        return sorted(self.options, key=lambda each: (fold(each.name), str(each), str(each.key)))


def checked_questions(questions: Questions) -> dict[Any, TypedQuestion]:
    """Reads a mapping of named questions. An error names the question at fault."""
    if not isinstance(questions, Mapping):
        raise TypeError(f"questions must map a name to each question, got {questions!r}")
    if not questions:
        raise InputError("there are no questions")
    if isinstance(questions.get("type"), str):
        raise InputError('give each question a name, as in {"urgent": {"type": "noul", ...}}')
    found = {}
    for key, given in questions.items():
        try:
            found[key] = TypedQuestion.of(given)
        except InputError as error:
            raise InputError(f"question {key!r}: {error}") from None
    return found


def _yes_and_no(criteria: Any) -> list[Option]:
    criteria = criteria or {}
    if not isinstance(criteria, Mapping) or any(fold(str(k)) not in _YES + _NO for k in criteria):
        raise InputError(f"a noul's criteria say what true and false mean, got {criteria!r}")
    meaning = {fold(str(key)) in _YES: _one_line(text) for key, text in criteria.items()}
    return [Option(False, "no", meaning.get(False, "")), Option(True, "yes", meaning.get(True, ""))]


def _choices(criteria: Any) -> list[Option]:
    if isinstance(criteria, _LISTS) and not any(isinstance(x, (dict, list)) for x in criteria):
        pairs = [(key, None) for key in criteria]
    elif isinstance(criteria, Mapping):
        pairs = list(criteria.items())
    else:
        raise InputError(
            f"a choice's criteria map each option to its meaning or to None, got {criteria!r}"
        )
    options: list[Option] = []
    taken: set[Any] = set()
    for key, meaning in pairs:
        if not (name := name_of(key) or (json.dumps(key) if isinstance(key, str) else "")):
            raise InputError(f"an option needs a name, got {key!r}")
        if taken & {name, key}:
            raise InputError(f"the option {name!r} is given twice")
        taken |= {name, key}
        options.append(Option(key, name, _one_line(meaning)))
    shown = as_listed([each.name for each in options])
    return [each._replace(name=_one_line(shown[each.name]) or each.name) for each in options]


def _levels(criteria: Any) -> list[Option]:
    if not isinstance(criteria, _LISTS) or any(each is None for each in criteria):
        raise InputError(f"a score's criteria list its levels, lowest first, got {criteria!r}")
    return [Option(level, _one_line(text) or str(level)) for level, text in enumerate(criteria)]


def _one_line(value: Any) -> str:
    return " ".join(as_text(value).split())


def _check_among(what: str, given: Any, known: Sequence[str]) -> None:
    if given not in known:
        close = difflib.get_close_matches(str(given), known, 1) or known
        raise InputError(f"there is no {what} {given!r}; use {' or '.join(close)}")
