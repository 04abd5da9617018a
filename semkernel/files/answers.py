"""Texts with their true labels, for fitting, evaluating and training."""

import functools
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from semkernel.errors import InputError
from semkernel.files.table import ReadOptions, Table, as_text
from semkernel.files.texts import Texts
from semkernel.scoring.labels import MAX_LABELS, LabelSet, names_among

ANSWER_COLUMNS = ("label", "labels", "answer", "class", "category", "target", "gold")
_ITEM = r"""'[^']*'|"[^"]*"|-?\d[\d.]*"""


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
        seen = (part for a in self.answers for part in (split_answer(a) if multi_label else [a]))
        if len(names := names_among(seen)) > MAX_LABELS:
            raise InputError(f"the answers have over {MAX_LABELS} values; check --label-column")
        return names

    def matched(self, labels: LabelSet, multi_label: bool = False) -> "Matched":
        """A marker such as `NA` is a missing answer, unless it is among `labels`."""
        find, found = functools.cache(labels.find), Matched([], [], [], Counter())
        for row, text, answer in zip(*self, strict=True):
            try:
                indices = list(map(find, split_answer(answer) if multi_label else [answer]))
            except InputError as error:
                raise InputError(f"row {row + 1}: {error}") from None
            if set(indices) == {None}:
                found.gaps[answer] += 1
                continue
            found.rows.append(row)
            found.texts.append(text)
            found.y.append(
                [i in indices for i in range(len(labels.names))] if multi_label else indices[0]
            )
        return found


def read_answers(
    table: Table,
    options: ReadOptions,
    answer_column: str | None,
    *,
    multi_label: bool = False,
    needs_text: bool = True,
) -> Answered:
    """With `multi_label`, an empty answer means that no label fits."""
    answer_at = table.find(answer_column, ANSWER_COLUMNS, "--label-column")
    texts = Texts(table, options) if needs_text else None
    if texts and len(texts.columns) > 1 and answer_at in texts.columns.values():
        raise InputError(f"the model would be shown the answers, in {table.columns[answer_at]!r}")
    found = Answered([], [], [])
    for number, (cells, problem) in enumerate(table.rows()):
        cell = cells[answer_at]
        answer = "|".join(map(_as_answer, cell if isinstance(cell, list) else [cell]))
        text = f"row {number}" if texts is None else texts.of(cells)
        if not problem and text.strip() and (answer or multi_label):
            for column, value in zip(found, (number, text, answer), strict=True):
                column.append(value)  # type: ignore[attr-defined]
    if not found.rows:
        raise InputError(f"{table.name} has no row with both a text and an answer")
    return found


def split_answer(answer: str) -> list[str]:
    """At | or ;, or as pandas writes a list: `['joy', 'fear']`."""
    if re.fullmatch(rf"\[\s*(({_ITEM})(,\s*|\s+|(?=\])))*\]", answer):
        return [item[1:-1] if item[0] in "'\"" else item for item in re.findall(_ITEM, answer)]
    return [part.strip() for part in re.split(r"[|;]", answer) if part.strip()]


def _as_answer(cell: Any) -> str:
    """Writes a cell as an answer. A float32 may have been widened, as to 0.10000000149."""
    is_fraction = isinstance(cell, float) and math.isfinite(cell) and not cell.is_integer()
    return f"{cell:.7g}" if is_fraction else as_text(cell).strip()
