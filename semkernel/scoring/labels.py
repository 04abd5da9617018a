"""Labels and answers as Python, pandas and files give them. `name_of` reads them all."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum
from numbers import Number
from typing import Any

from semkernel.errors import InputError

Label = str | bool | int | float | Enum
Labels = Iterable[Label] | Mapping[Any, str | Iterable[str]]

MAX_LABELS = 1024
MAX_WORD_LENGTH = 200
# How pandas, R, Excel and SQL write a gap. "None" is left out, as it is a common label.
_GAPS = {"na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"}
_GAPS |= {"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(\.0+)?")


class NamedNumber(int):
    """A member of an enum of integers, as a saved classifier gives it back."""

    name: str

    @classmethod
    def of(cls, number: int, name: str) -> "NamedNumber":
        found = cls(number)
        found.name = name
        return found

    def __str__(self) -> str:
        return self.name


def name_of(given: Any) -> str | None:
    """The text of a label or an answer; None if it is missing. 1, 1.0 and `np.int8(1)` give "1"."""
    value = plain(given)
    if isinstance(value, NamedNumber):
        return value.name
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, str):
        return value if value.strip() else None
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if not isinstance(value, Number):
        raise TypeError(f"a label must be a string, a number, a boolean or an enum, got {given!r}")
    return None if value != value else str(value).removesuffix(".0")


def stored_value(label: Any) -> Any:
    """Gives a label for a JSON file: as a number or a boolean if it is one, and else its name."""
    number = label.value if isinstance(label, Enum) else label
    if isinstance(label, (Enum, NamedNumber)) and isinstance(number, int):
        return int(number)
    return label if type(label) in (bool, int, float) else name_of(label)


def restored(name: str, value: Any) -> Any:
    """Gives a label back from its name and its `stored_value`."""
    if name_of(value) == name:
        return value
    if type(value) is not int:
        raise InputError(f"{name!r} has the value {value!r}")
    return NamedNumber.of(value, name)


def plain(value: Any) -> Any:
    """Turns a scalar of NumPy, torch or Arrow into Python's own, which prints as it did."""
    if hasattr(value, "as_py"):
        item, is_narrow = value.as_py(), str(value.type) in ("float", "halffloat")
    elif getattr(value, "ndim", None) == 0 and type(value).__name__ != "MaskedConstant":
        item, is_narrow = value.item(), value.itemsize < 8
    else:
        return value
    import numpy as np  # the command line starts without it

    if isinstance(item, float) and is_narrow:  # or float32's 0.1 would be 0.10000000149
        return float(str(value if isinstance(value, np.floating) else np.float32(item)))
    if isinstance(item, int) and isinstance(value, np.datetime64 | np.timedelta64):
        coarser = value.astype(f"{value.dtype.kind}8[us]")  # Python's times go no finer
        return coarser.item() if "ns" in str(value.dtype) and coarser == value else str(value)
    return item


class LabelSet:
    """Checked labels.

    Attributes:
        values: the labels as they were given.
        names: their texts.
        words: by name, the words that stand for each.
    """

    def __init__(self, labels: Labels) -> None:
        if isinstance(labels, (str, bytes, set)) or not isinstance(labels, Iterable):
            raise TypeError(f"labels must be a list of names or a mapping to words, got {labels!r}")
        if getattr(labels, "ndim", 1) != 1:
            raise TypeError("labels must be one column, got a table")
        pairs = list(labels.items() if isinstance(labels, Mapping) else ((n, n) for n in labels))
        if not 1 <= len(pairs) <= MAX_LABELS:
            raise InputError(f"labels must number 1 to {MAX_LABELS}, got {len(pairs)}")

        self.values: list[Any] = [plain(value) for value, _ in pairs]
        self.words: dict[str, list[str]] = {}
        owners: dict[str, str] = {}
        for value, given in pairs:
            name = _checked_name(value)
            words = list(given) if isinstance(given, (list, tuple)) else [given]
            if name in self.words:
                raise InputError(f"the label {name!r} is given twice")
            if not words:
                raise InputError(f"the label {name!r} has no words")
            self.words[name] = list(dict.fromkeys(_checked_name(word).strip() for word in words))
            for word in self.words[name]:
                if owners.setdefault(word, name) != name:
                    raise InputError(f"{word!r} stands for both {owners[word]!r} and {name!r}")
        self.names = list(self.words)

        self._exact = {key: i for keys in (self.values, self.names) for i, key in enumerate(keys)}
        if len(set(self.values)) < len(self.values):
            raise InputError(f"two of the labels are equal, as 1 and True are: {self.values}")
        self._alike: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            self._alike[_key(name)].append(index)
        self._numbers = {
            _key(str(int(number) if isinstance(number, int) else number)): index
            for index, label in enumerate(self.values)
            if isinstance(number := getattr(label, "value", label), Number)
        }

    def find(self, answer: Any, by_number: bool = False) -> int | None:
        """An answer's place among the labels; None if it is missing.

        Case, spaces, a final full stop and a final ".0" matter only if they tell two labels apart.
        `by_number` takes a whole number for a place, unless the labels are themselves numbers.
        """
        if (name := name_of(answer)) is None:
            return None
        answer, alike = plain(answer), self._alike.get(_key(name), [])
        if (index := self._exact.get(answer, self._exact.get(name))) is not None:
            return index
        if len(alike) == 1:
            return alike[0]
        if _key(name) in self._numbers:  # as 1 for True, or for a member of an enum
            return self._numbers[_key(name)]
        if not alike and (is_gap(name) or fold(name) == "none"):
            return None
        is_place = by_number and isinstance(answer, Number) and name.isdecimal()
        if is_place and int(name) < len(self.names) and not self.has_numbers:
            return int(name)
        raise self._unknown(answer)

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._alike

    def index(self, label: Any) -> int:
        """Gives a label's place, and raises if it is none of these."""
        if (index := self.find(label)) is None:
            raise self._unknown(label)
        return index

    @property
    def has_numbers(self) -> bool:
        return bool(self._numbers) or any(map(_WHOLE_NUMBER.fullmatch, self.names))

    def including(self, label: Any) -> "LabelSet":
        """Adds a last label, unless it is one of these."""
        if _checked_name(label) in self:
            return self
        return LabelSet(self.as_mapping() | {label: label})

    def as_mapping(self) -> dict[Any, list[str]]:
        return dict(zip(self.values, self.words.values(), strict=True))

    def _unknown(self, answer: Any) -> InputError:
        return InputError(f"{answer!r} is not one of the labels: {', '.join(self.names)}")


def names_among(answers: Iterable[str]) -> list[str]:
    """The labels that a file's answers show, sorted. Spellings that `find` equates are one."""
    found: dict[str, str] = {}
    for answer in dict.fromkeys(answers):
        if not is_gap(answer):
            found.setdefault(_key(answer), answer)
    are_whole = all(map(_WHOLE_NUMBER.fullmatch, found))  # "2.0" beside "1.5" keeps its form
    return [key if are_whole else found[key] for key in sorted(found)]


def says_nothing(names: Iterable[str], has_question: bool) -> bool:
    """Whether answers are mere codes, such as 0 and 1; or yes and no, with nothing asked."""
    kinds = r"((label|class|category)[ _-]?)?[+-]?\d+(\.0+)?"
    kinds += "" if has_question else "|true|false|yes|no|[a-z]"
    return all(re.fullmatch(kinds, fold(name)) for name in names)


def is_gap(text: str) -> bool:
    """Whether a text is blank, or a marker of a missing value such as "N/A"."""
    return fold(text) in _GAPS or not text.strip()


def fold(name: str) -> str:
    """Normalises a name for comparing: its case, spaces, Unicode form and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def _key(name: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(folded := fold(name))
    return whole[1] if whole else folded


def _checked_name(label: Any) -> str:
    if (name := name_of(label)) is None and not isinstance(label, str):
        raise InputError(f"a missing value cannot be a label, got {label!r}; drop it first")
    if name is None or len(name) > MAX_WORD_LENGTH:
        raise InputError(
            f"labels must have 1 to {MAX_WORD_LENGTH} characters, got {str(label)[:60]!r}"
        )
    return name
