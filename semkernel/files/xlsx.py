"""Excel workbooks."""

import contextlib
import datetime
import math
import pickle
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape

from semkernel.files import grid
from semkernel.files.table import HEADER_SEARCH_ROWS, ReadOptions, Row, Table, as_text

MAX_ROWS, MAX_COLUMNS, MAX_CELL = 1_048_575, 16_384, 32_767
_EXACT_INTEGERS = 10**15
# What XML cannot hold is written as _x001B_, and so a literal "_x001B_" needs escaping too.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read(path: Path, format: str, options: ReadOptions) -> Table:
    sheet = _choose_sheet(path, options)
    columns, rows = grid.with_header(_spooled(_records(path, sheet)), options, ", ")
    return Table(path, format, columns, rows)


def check_room(table: Table, n_added: int) -> None:
    for what, size, limit in (
        ("rows", table.n_rows, MAX_ROWS),
        ("columns", len(table.columns) + n_added, MAX_COLUMNS),
        ("characters in a cell", table.longest_cell, MAX_CELL),
    ):
        if size > limit:
            raise ValueError(f"xlsx holds {limit:,} {what}, not {size:,}; write CSV or Parquet")


def write(file: BinaryIO, table: Table, added: dict[str, type], rows: Iterator[list[Any]]) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("classified")
    sheet.freeze_panes = "A2"
    for cells in chain([[*table.columns, *added]], rows):
        sheet.append([_cell(sheet, value) for value in cells])
    workbook.save(file)


def _cell(sheet: Any, value: Any) -> Any:
    is_number = isinstance(value, float) and math.isfinite(value)
    is_number |= isinstance(value, int) and abs(value) < _EXACT_INTEGERS
    is_time = isinstance(value, (datetime.date, datetime.time, datetime.timedelta))
    if is_number or (is_time and getattr(value, "tzinfo", None) is None):
        return value
    if not (text := as_text(value)):
        return None
    cell = WriteOnlyCell(sheet, _NEEDS_ESCAPE.sub(lambda m: f"_x{ord(m[0]):04X}_", text))
    cell.data_type = "s"  # or "=1+1" would be a formula, and "#N/A" an error
    return cell


@contextlib.contextmanager
def _workbook(path: Path, data_only: bool = True) -> Iterator[Any]:
    with path.open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            yield workbook
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise ValueError(f"it is not a readable xlsx workbook: {error}") from error


def _choose_sheet(path: Path, options: ReadOptions) -> str:
    with _workbook(path) as workbook:
        names: list[str] = [sheet.title for sheet in workbook.worksheets]
        visible = [name for name in names if workbook[name].sheet_state == "visible"]
    if options.sheet is not None:
        found = [name for name in names if name.casefold() == options.sheet.casefold()]
    else:
        tops = {
            n: [r.cells for r in islice(_records(path, n), HEADER_SEARCH_ROWS)] for n in visible
        }
        found = [name for name, top in tops.items() if any(map(options.names_the_text, top))]
        found = found or [name for name, top in tops.items() if any(map(grid.filled_width, top))]
        found = found or names[:1]
    if len(found) != 1:
        raise ValueError(f"it has the sheets {names}; choose one with --sheet")
    return found[0]


def _records(path: Path, name: str) -> Iterator[Row]:
    """A formula gives its stored result, or its text if no program has computed it yet."""
    with _workbook(path) as results, _workbook(path, data_only=False) as formulas:
        computed, written = results[name], formulas[name]
        for sheet in (computed, written):
            sheet.reset_dimensions()  # some writers state wrong ones
        for cells, raw in zip(computed.rows, written.values, strict=True):
            yield Row([_value(cell, formula) for cell, formula in zip(cells, raw, strict=True)])


def _spooled(rows: Iterator[Row]) -> Callable[[], Iterator[Row]]:
    """A sheet is slow to parse and is read several times, so its rows go to a private file."""
    spool, n_rows = tempfile.NamedTemporaryFile(prefix="semkernel-"), 0  # noqa: SIM115
    for row in rows:
        pickle.dump(row, spool)
        n_rows += 1
    spool.flush()

    def again() -> Iterator[Row]:
        with open(spool.name, "rb") as file:
            yield from (pickle.load(file) for _ in range(n_rows))

    return again


def _value(cell: Any, formula: Any) -> Any:
    value = cell.value
    if value is None and cell.data_type == "n":
        value = getattr(formula, "text", formula)
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return unescape(value) if isinstance(value, str) else value
