"""Labels as users give them: names, or names with the words that stand for them."""

import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from semkernel.errors import SemkernelWarning

Labels = Sequence[str] | Mapping[str, str | Sequence[str]]

MAX_LABELS = 1024
MAX_WORD_LENGTH = 200
LOW_LABEL_MASS = 0.001  # a mass of 1% can still classify well
_ROWS_NAMED = 10


def words_by_label(labels: Labels) -> dict[str, list[str]]:
    """Check `labels`, and give each name its list of words."""
    if isinstance(labels, (str, bytes, set)) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must be a list of names or a mapping to words, got {labels!r}")
    pairs = list(labels.items() if isinstance(labels, Mapping) else ((n, n) for n in labels))
    if not 1 <= len(pairs) <= MAX_LABELS:
        raise ValueError(f"labels must number 1 to {MAX_LABELS}, got {len(pairs)}")

    result: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    for name, given in pairs:
        words: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
        for text in (name, *words):
            if not isinstance(text, str):
                raise TypeError(f"labels and their words must be strings, got {text!r}")
            if not text.strip() or len(text) > MAX_WORD_LENGTH:
                raise ValueError(
                    f"labels must have 1 to {MAX_WORD_LENGTH} characters, got {text[:60]!r}"
                )
        if name in result:
            raise ValueError(f"the label {name!r} is given twice")
        if not words:
            raise ValueError(f"the label {name!r} has no words")
        result[str(name)] = list(dict.fromkeys(word.strip() for word in words))
        for word in result[name]:
            if owners.setdefault(word, name) != name:
                raise ValueError(f"{word!r} stands for both {owners[word]!r} and {name!r}")
    return result


def index_of_label(answer: object, names: Sequence[str]) -> int:
    """Case, spaces and a final full stop matter only if they tell two names apart."""
    if answer in names:
        return names.index(answer)
    matches = [i for i, name in enumerate(names) if fold(name) == fold(str(answer))]
    if len(matches) != 1:
        raise ValueError(f"{answer!r} is not one of the labels: {', '.join(names)}")
    return matches[0]


def warn_of_low_mass(label_mass: Sequence[float], stacklevel: int = 3, of: str = "") -> None:
    """Names the rows that have next to none."""
    if rows := [row for row, mass in enumerate(label_mass) if mass < LOW_LABEL_MASS]:
        named = ", ".join(map(str, rows[:_ROWS_NAMED])) + ", …" * (len(rows) > _ROWS_NAMED)
        mean = sum(label_mass[row] for row in rows) / len(rows)
        where = f"{of}{len(rows)} of {len(label_mass)} rows ({named})"
        warnings.warn(low_mass_message(mean, where), SemkernelWarning, stacklevel=stacklevel)


def low_mass_message(mean_label_mass: float, where: str) -> str:
    return (
        f"the model put only {mean_label_mass:.1%} of its probability on the labels in {where}, so "
        "the result there says little; list them in the prompt, and end it where one should begin"
    )


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
