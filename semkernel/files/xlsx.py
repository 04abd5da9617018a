"""Reading Excel workbooks."""

import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import coordinate_to_tuple
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from semkernel.errors import InputError
from semkernel.files import grid
from semkernel.files.table import NoValue, ReadOptions, Row, Table, chosen, listed, reporting_damage

MAX_ROWS = 1_048_576  # Excel's
MAX_EXTENT = 50_000_000  # cells: the rows that have a value, times the widest of them
MAX_SHEET_MB, MAX_PART_MB = 2000, 200  # unpacked; the other parts are held in memory
# For a damaged archive; and for damaged XML, for which openpyxl has no error of its own.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError
_BAD_XML = SyntaxError, LookupError, TypeError, ValueError
# What XML cannot hold is stored as _x001B_. Any other, such as _x0020_, is meant as it stands:
# openpyxl and pandas escape nothing.
_ESCAPE = re.compile(r"_x((?i:00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF]))_")
_CELL_TYPES = "n", "s", "str", "inlineStr", "b", "d", "e"
_ROW, _CELL, _FORMULA, _VALUE = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "c", "f", "v"))


class _Stored(NamedTuple):
    """What a cell's XML holds, and openpyxl does not pass on."""

    formula: str | None
    number: str | None


class _Workbook(ExcelReader):
    def read_strings(self) -> None:
        """Reads them as they are stored. openpyxl undoes only the escape that protects others."""
        if (part := self.package.find(SHARED_STRINGS)) is not None:
            for _, node in iterparse(self.archive.open(part.PartName[1:])):
                if node.tag.endswith("}si"):
                    self.shared_strings.append(Text.from_tree(node).content)
                    node.clear()

    def records(self, name: str) -> grid.Records:
        """Yields a sheet's rows, each up to its last value, as styled cells may lie anywhere."""
        for number, cells, stored in self._parsed(name):
            values = [
                _value(cell, stored.get(at)) for at, cell in enumerate(cells[: max(stored)], 1)
            ]
            if width := next(
                (i for i in range(len(values), 0, -1) if values[i - 1] is not None), 0
            ):
                yield number, Row(values[:width])

    def _parsed(self, name: str) -> Iterator[tuple[int, Any, dict[int, _Stored]]]:
        """Yields a sheet's parsed rows, and blames only the parsers' errors on the file."""
        with reporting_damage("xlsx workbook", _DAMAGE + _BAD_XML):
            part = next(
                rel.target for sheet, rel in self.parser.find_sheets() if sheet.name == name
            )
            self.wb[name].reset_dimensions()  # some writers state wrong ones
            rows = enumerate(self.wb[name].rows, 1)
            for number, stored in _stored_rows(self.archive.open(part)):
                yield number, next(cells for n, cells in rows if n == number), stored


def read(path: Path, options: ReadOptions, spool: Path) -> Table:
    """Reads a sheet as a table. Its rows go to `spool`, as it is slow to parse and read often."""
    # It warns of styles and extensions that it does not know.
    with path.open("rb") as file, spool.open("wb") as out, warnings.catch_warnings(action="ignore"):
        with reporting_damage("xlsx workbook", _DAMAGE + _BAD_XML):
            book = _Workbook(file, read_only=True, data_only=True)
            _check_sizes(book.archive)
            book.read()
            # A sheet that the workbook lists and lacks is a KeyError.
            sheets = {sheet.name: book.wb[sheet.name] for sheet in book.parser.sheets}
        name, n_rows, width = _choose_sheet(book, sheets, options), 0, 0
        for n_rows, (number, row) in enumerate(book.records(name), 1):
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


def _check_sizes(archive: zipfile.ZipFile) -> None:
    for part in archive.infolist():
        is_streamed = re.match("xl/(worksheets|pivotCache)/", part.filename)
        most = MAX_SHEET_MB if is_streamed else MAX_PART_MB
        if part.filename.endswith((".xml", ".rels")) and part.file_size > most * 10**6:
            raise InputError(f"its part {part.filename} unpacks to over {most} MB; save it as CSV")


def _choose_sheet(book: _Workbook, sheets: dict[str, Any], options: ReadOptions) -> str:
    """Gives the one that was named, or the first if no other has a text column and it has."""
    tables = [name for name, sheet in sheets.items() if hasattr(sheet, "rows")]
    found = [name for name in tables if sheets[name].sheet_state == "visible"]
    if options.sheet is not None:
        found = [name for name in tables if name.casefold() == options.sheet.casefold()]
    elif len(found) > 1:
        tops = {name: grid.top_rows(book.records(name), options) for name in found}
        found = [name for name in found if tops[name]] or found[:1]
        if [name for name in found if grid.named_headers(tops[name], options)] == found[:1]:
            del found[1:]
    if len(found) != 1:
        raise InputError(f"it has the sheets {listed(tables, 100)}; choose one with --sheet")
    return found[0]


def _stored_rows(source: IO[bytes]) -> Iterator[tuple[int, dict[int, _Stored]]]:
    """Gives each row's filled cells by column. openpyxl drops those out of order without a word."""
    number = 0
    for _, row in iterparse(source):
        if row.tag != _ROW:
            if row.tag.endswith("}row") or (row.find(_CELL) is not None):
                raise ValueError(f"the row after row {number:,} is damaged")
            continue
        previous, number = number, int(float(row.get("r", number + 1)))
        if number > MAX_ROWS:
            raise InputError(f"a sheet may have {MAX_ROWS:,} rows")
        if number <= previous:
            raise ValueError(f"row {number:,} follows row {previous:,}")
        stored, column = {}, 0
        for cell in row.iter(_CELL):
            place = coordinate_to_tuple(name) if (name := cell.get("r")) else (number, column + 1)
            if place[0] != number or place[1] <= column or cell.get("t", "n") not in _CELL_TYPES:
                raise ValueError(f"the cell {name} is out of place, or of no known type")
            column = place[1]
            if len(cell):
                is_number = cell.get("t", "n") == "n"
                stored[column] = _Stored(
                    cell.findtext(_FORMULA), cell.findtext(_VALUE) if is_number else None
                )
        row.clear()
        if stored:
            yield number, stored


def _value(cell: Any, stored: _Stored | None) -> Any:
    """Gives a cell's value as a sheet would show it."""
    value = cell.value
    if stored is None:
        return value
    if value is None and cell.data_type == "n" and stored.formula is not None:
        return NoValue(f"={stored.formula}")
    if cell.data_type == "e" and stored.number:  # too large for the date that it is styled as
        return int(stored.number) if stored.number.isdecimal() else float(stored.number)
    if cell.data_type == "e":
        return NoValue(value or "")
    if type(value) is int:
        with reporting_damage("xlsx workbook", _BAD_XML):  # a style that it lacks
            shown_as = cell.number_format or ""
        return str(value).zfill(len(shown_as)) if re.fullmatch("00+", shown_as) else value
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)), value) if isinstance(value, str) else value
