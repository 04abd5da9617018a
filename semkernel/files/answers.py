"""Texts with their true labels, for fitting, evaluating and training."""

import functools
import math
import re
from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

from semkernel.errors import InputError
from semkernel.files.table import NoValue, ReadOptions, Table, as_text
from semkernel.files.texts import Texts
from semkernel.scoring.labels import MAX_LABELS, LabelSet, is_gap, names_among

ANSWER_COLUMNS = ("label", "labels", "answer", "class", "category", "target", "gold")
_ITEM = r"""'[^']*'|"[^"]*"|-?\d[\d.]*"""
_MARKS = {"0": False, "0.": False, "0.0": False, "false": False}
_MARKS |= {"1": True, "1.": True, "1.0": True, "true": True}


class Matched(NamedTuple):
    """The rows whose answers were found among the labels."""

    rows: list[int]
    texts: list[str]
    y: list[Any]  # a label's number; or with several labels to a text, whether each fits
    gaps: Counter[str]  # the markers of missing answers, whose rows are left out


class Answered(NamedTuple):
    """A file's texts with their answers, as it writes them."""

    rows: list[int]  # counted from 0; those that lack a text or an answer are left out
    texts: list[str]
    answers: list[str]

    def labels(self, multi_label: bool = False) -> list[str]:
        """Finds the labels, where no option gives them."""
        seen = self.answers
        if multi_label:
            if self._n_marks():
                raise InputError(
                    f"answers such as {max(seen, key=len)[:60]!r} mark which labels fit, and do "
                    "not name them; give --labels, in that order"
                )
            split = [_split(answer) for answer in seen]
            with_comma = [part for parts in split for part in parts if "," in part]
            if with_comma and any(len(parts) > 1 for parts in split):
                raise InputError(f"{with_comma[0]!r} may be one label or several; give --labels")
            seen = [each for parts in split for part in parts for each in _at_commas(part)]
        if len(names := names_among(seen)) > MAX_LABELS:
            raise InputError(f"the answers have over {MAX_LABELS} values; check --label-column")
        return names

    def matched(self, labels: LabelSet, multi_label: bool = False) -> "Matched":
        """Finds each answer among `labels`. A marker such as `NA` is missing, unless it is one."""
        find, found = functools.cache(labels.find), Matched([], [], [], Counter())
        n_labels, n_marks = len(labels.names), self._n_marks() if multi_label else 0
        if n_marks not in (0, n_labels):
            raise InputError(f"each answer has {n_marks} zeros and ones, for {n_labels} labels")

        def several(answer: str) -> list[int | None]:
            if n_marks and (marks := _marks(answer)):
                return list(compress(range(n_labels), marks))
            parts = _split(answer)
            whole = [
                each for part in parts for each in ([part] if part in labels else _at_commas(part))
            ]
            return list(map(find, whole))

        for row, text, answer in zip(*self, strict=True):
            try:
                indices = several(answer) if multi_label else [find(answer)]
            except InputError as error:
                raise InputError(f"row {row + 1}: {error}") from None
            if set(indices) == {None}:
                found.gaps[answer] += 1
                continue
            found.rows.append(row)
            found.texts.append(text)
            found.y.append([i in indices for i in range(n_labels)] if multi_label else indices[0])
        return found

    def _n_marks(self) -> int:
        """Gives L if every answer is L zeros and ones, such as `[1, 0, 1]`; and else 0."""
        lengths = {len(_marks(answer)) for answer in self.answers if not is_gap(answer)}
        return max(lengths) if len(lengths) == 1 and max(lengths) > 1 else 0


def read_answers(
    table: Table,
    options: ReadOptions,
    answer_column: str | None,
    *,
    multi_label: bool = False,
    needs_text: bool = True,
    may_lack: bool = False,
) -> Answered:
    """Reads the rows that have both a text and an answer.

    With `multi_label`, an empty answer means that no label fits.

    A table without any answer is refused, unless it `may_lack` them.
    """
    answer_at = table.find(answer_column, ANSWER_COLUMNS, "--label-column")
    texts = Texts(table, options) if needs_text else None
    if texts and answer_at in texts.columns.values():
        raise InputError(f"the model would be shown the answers, in {table.columns[answer_at]!r}")
    found = Answered([], [], [])
    for number, row in enumerate(table.rows()):
        cell = row.cells[answer_at]
        answer = "|".join(map(_as_answer, cell if isinstance(cell, list) else [cell]))
        text = f"row {number}" if texts is None else texts.of(row.cells)
        problem = texts.problem(row) if texts else row.problem
        if not problem and text.strip() and (answer or multi_label):
            for column, value in zip(found, (number, text, answer), strict=True):
                column.append(value)  # type: ignore[attr-defined]
    if not (found.rows or may_lack):
        raise InputError(f"{table.name} has no row with both a text and an answer")
    return found


def _split(answer: str) -> list[str]:
    """Splits at | or ;, or as Python and pandas write a list: `['joy', 'fear']`."""
    inner = answer[1:-1] if answer[:1] + answer[-1:] in ("[]", "()", "{}") else answer
    if inner != answer and re.fullmatch(rf"\s*(({_ITEM})(,\s*|\s+|$))*", inner):
        return [item[1:-1] if item[0] in "'\"" else item for item in re.findall(_ITEM, inner)]
    return [part.strip() for part in re.split(r"[|;\n]", inner) if part.strip()]


def _at_commas(part: str) -> list[str]:
    return [each.strip() for each in part.split(",") if each.strip()]


def _marks(answer: str) -> list[bool]:
    """Reads a row of zeros and ones. Any other answer gives an empty list."""
    items = re.findall(r"[^][(){},;|\s]+", answer.lower())
    return [_MARKS[item] for item in items] if set(items) <= _MARKS.keys() else []


def _as_answer(cell: Any) -> str:
    """Writes a cell as an answer. A float32 may have been widened, as to 0.10000000149."""
    if isinstance(cell, NoValue):
        return "#N/A"
    is_fraction = isinstance(cell, float) and math.isfinite(cell) and not cell.is_integer()
    return f"{cell:.7g}" if is_fraction else as_text(cell).strip()
