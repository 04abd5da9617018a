"""Texts with their true labels, for fitting, evaluating and training."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from semkernel.files.table import Table, as_text
from semkernel.scoring.labels import MAX_LABELS, fold, index_of_label

ANSWER_COLUMNS = ("label", "labels", "answer", "class", "category", "target", "gold")


class Answered(NamedTuple):
    rows: list[int]  # counted from 0; those that lack a text or an answer are left out
    texts: list[str]
    answers: list[str]

    def labels(self, multi_label: bool = False) -> list[str]:
        """In sorted order. Spellings that differ in case or spacing are one label."""
        seen = (part for a in self.answers for part in (split_answer(a) if multi_label else [a]))
        names: dict[str, str] = {}
        for name in seen:
            names.setdefault(fold(name), name)
        if len(names) > MAX_LABELS:
            raise ValueError(f"the answers have over {MAX_LABELS} values; check --label-column")
        return [names[key] for key in sorted(names)]

    def indices(self, names: Sequence[str]) -> list[int]:
        known: dict[str, int] = {}
        for row, answer in zip(self.rows, self.answers, strict=True):
            try:
                known[answer] = known[answer] if answer in known else index_of_label(answer, names)
            except ValueError as error:
                raise ValueError(f"row {row + 1}: {error}") from None
        return [known[answer] for answer in self.answers]


def read_answers(
    table: Table,
    text_column: Sequence[str] | None,
    answer_column: str | None,
    *,
    multi_label: bool = False,
    needs_text: bool = True,
) -> Answered:
    """With `multi_label`, an empty answer means that no label fits."""
    answer_at = table.find(answer_column, ANSWER_COLUMNS, "--label-column")
    text_at = table.text_columns(text_column) if needs_text else None
    found = Answered([], [], [])
    for number, (cells, problem) in enumerate(table.rows()):
        cell = cells[answer_at]
        if isinstance(cell, float) and cell.is_integer():  # as pandas saves a column with gaps
            cell = int(cell)
        answer = "|".join(map(str, cell)) if isinstance(cell, list) else as_text(cell).strip()
        text = f"row {number}" if text_at is None else table.text(cells, text_at)
        if not problem and text.strip() and (answer or multi_label):
            for column, value in zip(found, (number, text, answer), strict=True):
                column.append(value)  # type: ignore[attr-defined]
    if not found.rows:
        raise ValueError(f"{table.name} has no row with both a text and an answer")
    return found


def split_answer(answer: str) -> list[str]:
    return [part.strip() for part in re.split(r"[|;]", answer) if part.strip()]
