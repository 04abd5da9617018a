"""A table that can be read again and again without being held in memory."""

import enum
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from semkernel.scoring.labels import fold

MAX_CELL = 1_000_000  # characters
HEADER_SEARCH_ROWS = 30
TEXT_COLUMNS = (
    "text",
    "sentence",
    "comment",
    "comment_text",
    "review",
    "message",
    "content",
    "body",
    "tweet",
)


class Absent(enum.Enum):
    KEY = enum.auto()  # a JSON object lacks it, which is not the same as null


class Row(NamedTuple):
    cells: list[Any]
    problem: str | None = None  # why it could not be read; the cells then hold it as it stood


@dataclass(frozen=True)
class ReadOptions:
    text_column: str | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header_row: int | None = None  # counted from 1; 0 if there is none

    def names_the_text(self, cells: Sequence[Any]) -> bool:
        wanted = TEXT_COLUMNS if self.text_column is None else (fold(self.text_column),)
        return any(isinstance(cell, str) and fold(cell) in wanted for cell in cells)


@dataclass
class Table:
    path: Path
    format: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    encoding: str | None = None  # None for a binary format
    name: str = ""  # for messages
    n_rows: int = 0
    types: list[set[type]] = field(default_factory=list)
    longest_cell: int = 0

    def survey(self) -> None:
        """One pass that counts the rows, so that a bad file is refused before a model loads."""
        self.types = [set() for _ in self.columns]
        for row in self.rows():
            self.n_rows += 1
            for seen, cell in zip(self.types, row.cells, strict=True):
                seen.add(str if type(cell) is int and abs(cell) >> 63 else type(cell))
                if isinstance(cell, (str, list, dict)):
                    self.longest_cell = max(self.longest_cell, len(as_text(cell)))
            if self.longest_cell > MAX_CELL:
                raise ValueError(f"row {self.n_rows} has a cell of over {MAX_CELL:,} characters")

    def find(self, wanted: str | None, usual: Sequence[str], flag: str) -> int:
        """The column `wanted`, in any case, or else the one that has a usual name."""
        if found := self.matching(wanted, usual):
            if len(found) == 1:
                return found[0]
            names = [self.columns[i] for i in found]
            raise ValueError(f"{self.name}: any of the columns {names} may be meant; set {flag}")
        if wanted is not None and wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return int(wanted) - 1
        listed = ", ".join(repr(name[:40]) for name in self.columns[:20])
        raise ValueError(
            f"{self.name} has no column {wanted or usual[0]!r}, only {listed}; "
            f"set {flag}, or --header-row if those are not its column names"
        )

    def matching(self, wanted: str | None, usual: Sequence[str]) -> list[int]:
        if self.columns.count(wanted or "\0") == 1:
            return [self.columns.index(wanted or "")]
        for names in [usual[:1], usual] if wanted is None else [[fold(wanted)]]:
            if found := [i for i, name in enumerate(self.columns) if fold(name) in names]:
                return found
        return []

    def text_index(self, wanted: str | None) -> int:
        has_own_names = self.format not in ("csv", "tsv", "xlsx") or self.columns == ["column_1"]
        if wanted is None and len(self.columns) == 1 and has_own_names:
            return 0
        return self.find(wanted, TEXT_COLUMNS, "--text-column")

    def column(self, index: int) -> Iterator[str]:
        """As text; empty for a row that could not be read."""
        return ("" if row.problem else as_text(row.cells[index]) for row in self.rows())


def as_text(cell: Any) -> str:
    if cell is None or cell is Absent.KEY or cell != cell:
        return ""
    if isinstance(cell, (list, dict)):
        return json.dumps(cell, ensure_ascii=False, default=as_text)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell)


def distinct_names(columns: Iterable[str]) -> list[str]:
    """For formats that cannot hold one name twice."""
    names: dict[str, None] = {}
    for name in columns:
        while name in names:
            name += "_"
        names[name] = None
    return list(names)
