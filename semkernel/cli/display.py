"""Results as a table on a terminal."""

import shutil
from collections.abc import Iterable
from typing import Any

from semkernel._utils.iteration import chunks
from semkernel.cli import terminal

Cells = list[Any]  # those that a row gains, such as `Predictions.records` gives
Rows = Iterable[tuple[str, Cells]]  # each with its text


def show_labels(rows: Rows, names: list[str]) -> None:
    """Prints each label's probability if there is room, else the top one and the runner-up."""
    room, label_width = shutil.get_terminal_size().columns, min(max(10, *map(len, names)), 24)
    in_full = sum(max(len(name), 4) + 2 for name in names) < room - label_width - 42
    header = ["prediction", *(names if in_full else ["confidence", "runner-up"])]
    widths = [label_width, *(max(len(name), 4) for name in header[1:])]
    widths[-1] = widths[-1] if in_full else label_width + 5

    def line(cells: Cells) -> list[str]:
        prediction, confidence, _, *probs, note = cells
        start = _noted(prediction, note)
        if confidence is None:
            return [start]
        if in_full:
            return [start, *(f"{p:.2f}" for p in probs)]
        second, name = sorted(zip(probs, names, strict=True))[-2:][0]
        return [start, f"{confidence:.2f}", f"{name} {second:.2f}"]

    _show(((text, line(cells)) for text, cells in rows), header, widths)


def show_answers(rows: Rows, columns: list[str], questions: list[str]) -> None:
    """Prints a column for each question."""
    places = [columns.index(name) for name in questions]

    def line(record: Cells) -> list[str]:
        cells = [f"{x:.2f}" if isinstance(x := record[at], float) else x or "" for at in places]
        return [_noted(cells[0], record[-1]), *cells[1:]]

    widths = [min(max(len(name), 10), 24) for name in questions]
    _show(((text, line(record)) for text, record in rows), questions, widths)


def _noted(cell: str | None, note: str | None) -> str:
    return " ".join(filter(None, [cell, note and f"({note})"]))


def _show(rows: Iterable[tuple[str, list[Any]]], header: list[str], widths: list[int]) -> None:
    room = shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths)
    lines = ([_shortened(" ".join(text.split())), *cells] for text, cells in rows)
    for number, block in enumerate(chunks(lines, 16)):
        names = None if number else ["text", *header]
        terminal.show_table(names, block, [max(20, min(80, room)), *widths])


def _shortened(text: str) -> str:
    return text[:300] + "…" * (len(text) > 300)
