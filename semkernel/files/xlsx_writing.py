"""Writing Excel workbooks."""

import datetime
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.rich_text import CellRichText

from semkernel.errors import InputError
from semkernel.files.table import MAX_COLUMNS, Table, as_text
from semkernel.files.xlsx import MAX_ROWS

MAX_CELL = 32_767  # Excel's
_EXACT_INTEGERS = 10**15
# What XML cannot hold is written as _x001B_, and so a literal "_x001B_" needs escaping too.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def check_room(table: Table, n_added: int) -> None:
    """Refuses a table with more rows, columns or characters in a cell than Excel holds."""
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
    """Makes a cell of a value. What Excel has no exact number or time for is written as text."""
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
    """Whether Excel holds a time exactly: in whole milliseconds, with no zone, and after 1900."""
    is_time = isinstance(value, (datetime.date, datetime.time, datetime.timedelta))
    is_plain = (
        is_time and not getattr(value, "tzinfo", None) and getattr(value, "year", 1901) > 1900
    )
    return is_plain and not re.search(r"\.\d{3}0*[1-9]", str(value))
