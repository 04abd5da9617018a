"""The answers that `Classifier.fit` is given."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from itertools import compress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils.arrays import Ints
from semkernel.engine.records import Record, index_of
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet, fold, name_of, plain


class Answers(NamedTuple):
    """The answers as the labels' numbers."""

    y: Ints  # [N], or [N, L] with several labels to a text
    missing: set[int]  # the rows whose `y` means nothing


def checked_answers(answers: Iterable[Any], labels: LabelSet, n: int, multi_label: bool) -> Answers:
    """Reads answers that are enough for a fit."""
    y, missing = found = read_each_answer(answers, labels, n, multi_label)
    if n and len(missing) == n:
        raise InputError("every answer is missing")
    if not multi_label and len(classes := set(np.delete(y, list(missing)))) == 1:
        name = labels.names[classes.pop()]
        raise InputError(f"every answer is {name!r}; a fit needs at least two classes")
    return found


def read_each_answer(
    answers: Iterable[Any], labels: LabelSet, n: int, multi_label: bool
) -> Answers:
    """Turns each of `n` answers into its label's number, and notes the missing ones."""
    if isinstance(answers, (str, bytes, Mapping, set)) or not isinstance(answers, Iterable):
        kind = type(answers).__name__
        raise TypeError(f"answers must be a list with an entry for each text, got a {kind}")
    given = list(answers)
    if (columns := getattr(answers, "columns", None)) is not None:
        if not multi_label or sorted(map(labels.index, columns)) != list(range(len(labels.names))):
            raise TypeError("answers must be one column, or with multi_label one for each label")
        given = list(np.asarray(answers)[:, np.argsort([labels.index(each) for each in columns])])
    if len(given) != n:
        raise InputError(f"there are {n} texts but {len(given)} answers")
    if multi_label:
        given = [_listed(each) for each in given]
        if all(_are_indicators(each, len(labels.names)) for each in given):
            given = [_marked(each, labels) for each in given]

    y, missing = np.zeros((n, len(labels.names)) if multi_label else n, dtype=np.int64), set()
    for row, answer in enumerate(given):
        try:
            found = _indicators(answer, labels) if multi_label else labels.find(answer, True)
        except InputError as error:
            raise InputError(f"answers[{row}]: {error}") from None
        if found is None:
            missing.add(row)
        else:
            y[row] = found
    return Answers(y, missing)


def check_not_shown(texts: Sequence[str], y: Ints, missing: set[int], labels: LabelSet) -> None:
    """Refuses records with a field that holds the answers, as a whole DataFrame easily does."""
    rows = [
        (t, y[row]) for row, t in enumerate(texts) if row not in missing and isinstance(t, Record)
    ]
    for name in rows[0][0].fields if rows and y.ndim == 1 and len(rows[0][0].fields) > 1 else ():
        if all(fold(t.fields.get(name, "")) == fold(labels.names[answer]) for t, answer in rows):
            raise InputError(f"the field {name!r} holds the answers; name the others with columns=")


def check_same_index(texts: Any, answers: Any) -> None:
    """Refuses two of pandas' objects whose rows are not the same ones in the same order."""
    indices = [index for each in (texts, answers) if hasattr(index := index_of(each), "equals")]
    if len(indices) < 2 or len(indices[0]) != len(indices[1]) or indices[0].equals(indices[1]):
        return
    # One that merely counts was made by place, unless the other is those very numbers shuffled.
    counts = any(list(index) == list(range(len(index))) for index in indices)
    if not counts or set(indices[0]) == set(indices[1]):
        raise InputError(
            "the texts and the answers have different indexes, so they may not be lined up; pass "
            "answers.loc[texts.index], or if they go together by place, answers.to_numpy()"
        )


def _listed(answer: Any) -> list[Any]:
    answer = plain(answer)
    is_one = isinstance(answer, (str, bytes, Enum)) or getattr(answer, "ndim", 1) == 0
    return list(map(plain, answer)) if isinstance(answer, Iterable) and not is_one else [answer]


def _indicators(answer: list[Any], labels: LabelSet) -> list[bool] | None:
    """Tells of each label whether an answer lists it. None if the answer is missing."""
    found = list(map(labels.find, answer))
    return None if set(found) == {None} else [i in found for i in range(len(labels.names))]


def _are_indicators(answer: list[Any], n_labels: int) -> bool:
    """Whether an answer is missing, or is a row of 0 and 1 as from `MultiLabelBinarizer`."""
    known = [each for each in answer if name_of(each) is not None]
    is_row = len(answer) == n_labels or (len(answer) == 1 and not known)
    return is_row and all(isinstance(each, Number) and each in (0, 1) for each in known)


def _marked(indicators: list[Any], labels: LabelSet) -> list[str | None]:
    """Names the labels that a row of 0 and 1 marks."""
    if None in map(name_of, indicators):
        return [None]
    return list(compress(labels.names, indicators))
