"""What `Classifier.fit` is told of the texts: their answers, or how common each label is."""

from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils.arrays import Ints
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet, plain


class Answers(NamedTuple):
    y: Ints  # [N], or [N, L] with several labels to a text
    missing: set[int]  # the rows whose `y` means nothing


def checked_answers(answers: Iterable[Any], labels: LabelSet, n: int, multi_label: bool) -> Answers:
    if isinstance(answers, (str, bytes, Mapping, set)) or not isinstance(answers, Iterable):
        kind = type(answers).__name__
        raise TypeError(f"answers must be a list with an entry for each text, got a {kind}")
    if hasattr(answers, "columns"):
        raise TypeError("answers must be one column, got a table")
    given = list(answers)
    if len(given) != n:
        raise InputError(f"there are {n} texts but {len(given)} answers")
    if multi_label and all(_are_indicators(each, len(labels.names)) for each in given):
        return Answers(np.array([list(each) for each in given], dtype=np.int64), set())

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
    if n and len(missing) == n:
        raise InputError("every answer is missing")
    if not multi_label and len(classes := set(np.delete(y, list(missing)))) == 1:
        name = labels.names[classes.pop()]
        raise InputError(f"every answer is {name!r}; a fit needs at least two classes")
    return Answers(y, missing)


def checked_shares(shares: Any, labels: LabelSet, multi_label: bool) -> list[float] | None:
    if shares is None:
        if multi_label:
            raise InputError("with multi_label, fit needs answers or each label's class_shares")
        return None
    if hasattr(shares, "items") and not _has_default_index(shares):
        by_index = {labels.index(name): share for name, share in shares.items()}
        shares = [by_index[index] for index in sorted(by_index)]
    if len(shares) != len(labels.names):
        raise InputError(f"class_shares must give a share for each of {labels.names}")
    if not all(0 < share < (1 if multi_label else np.inf) for share in shares):
        raise InputError(f"class_shares must lie between 0 and 1, got {list(shares)}")
    return [float(share) for share in shares]


def _indicators(answer: Any, labels: LabelSet) -> list[bool] | None:
    """An empty list says that no label fits; a missing answer says nothing."""
    found = [labels.find(each) for each in (answer if _is_list(answer) else [answer])]
    if set(found) == {None}:
        return None
    return [index in found for index in range(len(labels.names))]


def _are_indicators(answer: Any, n_labels: int) -> bool:
    """A row of 0 and 1, as scikit-learn's `MultiLabelBinarizer` gives it."""
    is_row = _is_list(answer) and not isinstance(answer, set) and len(answer) == n_labels
    return is_row and all(isinstance(x, Number) and x in (0, 1) for x in map(plain, answer))


def _is_list(answer: Any) -> bool:
    return isinstance(answer, (list, tuple, set, frozenset)) or getattr(answer, "ndim", 0) > 0


def _has_default_index(shares: Any) -> bool:
    """A pandas Series counts by its index, as from `value_counts`, unless it was given none."""
    return type(getattr(shares, "index", None)).__name__ == "RangeIndex"
