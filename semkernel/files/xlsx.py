"""Excel workbooks."""

import datetime
import math
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.rich_text import CellRichText
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.xml.constants import SHARED_STRINGS
from openpyxl.xml.functions import iterparse

from semkernel.errors import InputError
from semkernel.files import grid
from semkernel.files.table import ReadOptions, Row, Table, as_text, chosen, listed, reporting_damage

MAX_ROWS, MAX_COLUMNS, MAX_CELL = 1_048_576, 16_384, 32_767  # Excel's
MAX_EXTENT = 50_000_000  # cells: the rows that have a value, times the widest of them
_EXACT_INTEGERS = 10**15
# For a damaged archive; and for damaged XML, for which openpyxl has no error of its own.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError
_BAD_XML = SyntaxError, LookupError, TypeError, ValueError
# What XML cannot hold is written as _x001B_, and so a literal "_x001B_" needs escaping too.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
# Any other, such as _x0020_, is meant as it stands: openpyxl and pandas escape nothing.
_ESCAPE = re.compile(r"_x((?i:00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF]))_")


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """As they are stored. openpyxl undoes only the escape that protects the others."""
        if (part := self.package.find(SHARED_STRINGS)) is not None:
            for _, node in iterparse(self.archive.open(part.PartName[1:])):
                if node.tag.endswith("}si"):
                    self.shared_strings.append(Text.from_tree(node).content)
                    node.clear()


def read(path: Path, options: ReadOptions, spool: Path) -> Table:
    """A sheet is slow to parse and is read several times, so its rows go to `spool`."""
    # It warns of styles and extensions that it does not know.
    with path.open("rb") as file, spool.open("wb") as out, warnings.catch_warnings(action="ignore"):
        with reporting_damage("xlsx workbook", _DAMAGE + _BAD_XML):
            readers = [_Reader(file, read_only=True, data_only=only) for only in (True, False)]
            for reader in readers:
                reader.read()
            # A sheet that the workbook lists and lacks is a KeyError.
            sheets = {s.name: [r.wb[s.name] for r in readers] for s in readers[0].parser.sheets}
        name, n_rows, width = _choose_sheet(sheets, options), 0, 0
        for n_rows, (number, row) in enumerate(_records(*sheets[name]), 1):
            if n_rows * (width := max(width, len(row.cells))) > MAX_EXTENT:
                raise InputError(
                    f"by row {number:,}, {width:,} columns make over {MAX_EXTENT:,} cells; "
                    "delete stray cells on the right, or save it as CSV"
                )
            pickle.dump((number, row), out)

    def records() -> grid.Records:
        with spool.open("rb") as file:
            yield from (pickle.load(file) for _ in range(n_rows))

    table = grid.read(path, "xlsx", records, options, least_width=width)
    table.notes.insert(0, f"sheet {chosen([name], [other for other in sheets if other != name])}")
    return table


def _choose_sheet(sheets: dict[str, list[Any]], options: ReadOptions) -> str:
    """The one that was named, or the only visible one with a text column, or with anything."""
    tables = {name: sheet for name, (sheet, _) in sheets.items() if hasattr(sheet, "rows")}
    found = [name for name, sheet in tables.items() if sheet.sheet_state == "visible"]
    if options.sheet is not None:
        found = [name for name in tables if name.casefold() == options.sheet.casefold()]
    elif len(found) > 1:
        tops = {name: grid.top_rows(_records(*sheets[name]), options) for name in found}
        headers = {name: top.get(grid.find_header(top, options), []) for name, top in tops.items()}
        named = [name for name in found if options.names_the_text(headers[name])]
        found = named or [name for name in found if tops[name]] or found[:1]
    if len(found) != 1:
        raise InputError(f"it has the sheets {listed(list(tables), 100)}; choose one with --sheet")
    return found[0]


def _records(computed: Any, written: Any) -> grid.Records:
    """Rows end at their last value, since a cell that is only styled may lie anywhere."""
    for number, (cells, raw) in enumerate(_parsed(computed, written), 1):
        if number > MAX_ROWS:
            raise InputError(f"a sheet may have {MAX_ROWS:,} rows")
        if raw and raw.count(None) < len(raw):
            width = next(i for i in range(len(raw), 0, -1) if raw[i - 1] is not None)
            yield number, Row(list(map(_value, cells[:width], raw)))


def _parsed(computed: Any, written: Any) -> Iterator[tuple[Any, Any]]:
    """Apart from `_records`, so that only openpyxl's errors are blamed on the file."""
    with reporting_damage("xlsx workbook", _DAMAGE + _BAD_XML):
        for sheet in (computed, written):
            sheet.reset_dimensions()  # some writers state wrong ones
        yield from zip(computed.rows, written.values, strict=True)


def _value(cell: Any, formula: Any) -> Any:
    """A formula gives its stored result, or its text if no program has computed it yet."""
    value = cell.value
    if value is None and cell.data_type == "n":
        value = getattr(formula, "text", formula)
    if type(value) is int:
        with reporting_damage("xlsx workbook", _BAD_XML):  # a style that it lacks
            shown_as = cell.number_format or ""
        return str(value).zfill(len(shown_as)) if re.fullmatch("00+", shown_as) else value
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)), value) if isinstance(value, str) else value


def check_room(table: Table, n_added: int) -> None:
    cells = chain(table.columns, chain.from_iterable(row.cells for row in table.rows()))
    sizes = (len(as_text(cell).encode("utf-16-le", "surrogatepass")) // 2 for cell in cells)
    for what, size, limit in (
        ("rows", table.n_rows, MAX_ROWS - 1),
        ("columns", len(table.columns) + n_added, MAX_COLUMNS),
        ("characters in a cell (an emoji counts as two)", max(sizes), MAX_CELL),
    ):
        if size > limit:
            raise InputError(f"xlsx holds {limit:,} {what}, not {size:,}; write CSV or Parquet")


def write(file: BinaryIO, table: Table, added: dict[str, type], rows: Iterator[list[Any]]) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("classified")
    sheet.freeze_panes = "A2"
    for cells in chain([[*table.columns, *added]], rows):
        sheet.append([_cell(sheet, value) for value in cells])
    workbook.save(file)


def _cell(sheet: Any, value: Any) -> Any:
    """What Excel has no exact number or time for is written as text."""
    if (isinstance(value, int) and abs(value) < _EXACT_INTEGERS) or _is_excel_time(value):
        return value
    if not (text := _NEEDS_ESCAPE.sub(lambda m: f"_x{ord(m[0]):04X}_", as_text(value))):
        return None
    # openpyxl would cut a plain string, escapes and all, to MAX_CELL, and a float to 16 digits.
    cell = WriteOnlyCell(sheet, CellRichText(text) if len(text) > MAX_CELL else text)
    # Left alone, "=1+1" would be a formula, and "#N/A" an error.
    cell.data_type = "n" if isinstance(value, float) and math.isfinite(value) else "s"
    return cell


def _is_excel_time(value: Any) -> bool:
    """In whole milliseconds, with no zone, and after 1900."""
    is_time = isinstance(value, (datetime.date, datetime.time, datetime.timedelta))
    is_plain = (
        is_time and not getattr(value, "tzinfo", None) and getattr(value, "year", 1901) > 1900
    )
    return is_plain and not re.search(r"\.\d{3}0*[1-9]", str(value))
