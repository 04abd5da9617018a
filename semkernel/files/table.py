"""A table that can be read again and again without being held in memory."""

import contextlib
import enum
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from semkernel.engine.records import Layout
from semkernel.errors import InputError
from semkernel.scoring.labels import fold

MAX_CELL = 1_000_000  # characters
MAX_COLUMNS = 16_384  # Excel's
MAX_DEPTH = 100  # of lists and objects in a cell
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
    """Marks a cell that its row does not have."""

    KEY = enum.auto()  # a JSON object lacks it, which is not the same as null


class Numeral(str):
    """A JSON number that no float holds, such as 1e400."""


class NoValue(str):
    """A sheet's cell that shows an error, or holds a formula that no program has computed."""


class Row(NamedTuple):
    """One row of a table."""

    cells: list[Any]
    problem: str | None = None  # why it could not be read; the cells then hold it as it stood


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. What is None is found from the file itself."""

    text_column: Sequence[str] | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header_row: int | None = None  # counted from 1; 0 if there is none
    quotes: bool | None = None  # whether they enclose cells, or are only text
    layout: Layout = field(default_factory=Layout)  # the columns that the prompt names

    @property
    def text_names(self) -> Sequence[str]:
        """The names of the columns that the user said must be there."""
        layout = self.layout
        columns = () if layout.is_one_text else layout.columns  # any lone text can stand in for it
        return (self.text_column or columns or ()) if layout.has_text else layout.named

    def names_the_text(self, cells: Iterable[Any]) -> bool:
        """Whether one of these cells is the name of a text column, as in a header."""
        names = self.text_names or (*TEXT_COLUMNS, *(self.layout.columns or ()))
        wanted = [fold(name) for name in names if not name.isdecimal()]
        return any(isinstance(cell, str) and fold(cell) in wanted for cell in cells)


@dataclass
class Table:
    """A file's columns, and a function that reads its rows anew."""

    path: Path
    format: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    notes: list[str] = field(default_factory=list)  # what was chosen, and what passed over
    header_row: int = 0  # 0 unless a row gave the names, which may then be data
    encoding: str | None = None  # None for a binary format
    has_byte_order_mark: bool = False
    name: str = ""  # for messages
    n_rows: int = 0

    def survey(self) -> None:
        """One pass that counts the rows, so that a bad file is refused before a model loads."""
        for row in self.rows():
            self.n_rows += 1
            if any(len(as_text(cell)) > MAX_CELL for cell in row.cells):
                raise InputError(f"row {self.n_rows} has a cell of over {MAX_CELL:,} characters")

    def find(self, wanted: str | None, usual: Sequence[str], flag: str) -> int:
        """The column `wanted`, in any case, or else the one that has a usual name."""
        if found := self.matching(wanted, usual):
            if len(found) == 1:
                return found[0]
            names = [self.columns[i] for i in found]
            raise InputError(f"{self.name}: any of the columns {names} may be meant; set {flag}")
        if wanted is not None and wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return int(wanted) - 1
        fix = flag + ", or --header-row if those are not its column names" * bool(self.header_row)
        raise InputError(
            f"{self.name} has no column {wanted or usual[0]!r}, only {listed(self.columns)}; "
            f"set {fix}"
        )

    def matching(self, wanted: str | None, usual: Sequence[str]) -> list[int]:
        """Finds the columns called `wanted`, or if that is None, those with a usual name."""
        if self.columns.count(wanted or "\0") == 1:
            return [self.columns.index(wanted or "")]
        for names in [usual[:1], usual] if wanted is None else [[fold(wanted)]]:
            if found := [i for i, name in enumerate(self.columns) if fold(name) in names]:
                return found
        return []


def as_text(cell: Any) -> str:
    if cell is None or cell is Absent.KEY or cell != cell:
        return ""
    if isinstance(cell, (list, dict)):
        return as_json(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell)


def as_json(cell: Any, depth: int = 0) -> str:
    """Writes a cell as JSON. `json.dumps` can neither write a `Numeral` nor stop at a depth."""
    if not isinstance(cell, (list, tuple, dict)):
        return cell if isinstance(cell, Numeral) else _encode(cell)
    if depth == MAX_DEPTH:
        raise RecursionError
    if isinstance(cell, dict):
        pairs = (f"{_encode(key)}: {as_json(value, depth + 1)}" for key, value in cell.items())
        return "{" + ", ".join(pairs) + "}"
    return "[" + ", ".join(as_json(value, depth + 1) for value in cell) + "]"


_encode = json.JSONEncoder(ensure_ascii=False, default=as_text).encode


def distinct_names(columns: Iterable[str]) -> list[str]:
    """Adds underscores to repeated names, for formats that cannot hold one name twice."""
    names: dict[str, None] = {}
    latest: dict[str, str] = {}
    for given in columns:
        name = latest.get(given, given)
        while name in names:
            name += "_"
        if len(name) - len(given) >= MAX_COLUMNS:
            raise InputError(f"the name {given[:60]!r} is there over {MAX_COLUMNS:,} times")
        names[name], latest[given] = None, name
    return list(names)


def listed(names: Sequence[str], most: int = 12) -> str:
    """Quotes the first few names for a message, and counts the rest."""
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown + f" and {len(names) - most:,} more" * (len(names) > most)


def chosen(taken: Sequence[str], others: Sequence[str]) -> str:
    """Says for a message which names were taken, and which were not."""
    return listed(taken) + f", not {listed(others)}" * bool(others)


@contextlib.contextmanager
def reporting_damage(kind: str, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turns a parser's `errors` into an `InputError` that calls the file damaged."""
    try:
        yield
    except InputError:
        raise
    except errors as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200] or type(error).__name__
        raise InputError(f"it is not a readable {kind} ({cause}); save it again") from error
