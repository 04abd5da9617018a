"""Writing a table's own columns, unchanged, followed by new ones."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from semkernel._utils import extras
from semkernel.errors import InputError
from semkernel.files.formats import FORMATS, format_of
from semkernel.files.table import Absent, Table, as_json, as_text, distinct_names

OUTPUT_FORMATS = tuple(format for format in FORMATS if format != "txt")
# What a spreadsheet would run: all after "=", and after "+", "-" or "@" a function's call, a
# command (DDE) or a link to another file. Excel in Japan takes the wide forms too.
_FORMULA = re.compile(
    r"""\s*(?: [=＝]
             | [-+@－＋＠] .* (?: [^\W\d]\d*\( | \| | '! )
             | [-+－＋] .* [^\W\d]\d*\s+\(
             | [@＠] [\w.]+\s+\( )""",
    re.DOTALL | re.VERBOSE,
)


def output_format(path: Path | None, given: str | None, table: Table, n_added: int) -> str:
    """The format to write in, once it is known to have room for the table."""
    if path is None:
        format = given or (table.format if table.format in ("tsv", "json", "jsonl") else "csv")
    else:
        format = given or format_of(path) or ""
    if format not in OUTPUT_FORMATS:
        known = ", ".join(OUTPUT_FORMATS)
        raise InputError(f"cannot write {given or path}: the format must be one of {known}")
    if format == "parquet":
        extras.require("parquet", "Parquet")
    if format == "xlsx":
        from semkernel.files import xlsx_writing

        xlsx_writing.check_room(table, n_added)
    return format


def joined(table: Table, records: Iterable[list[Any]]) -> Iterator[list[Any]]:
    for row, record in zip(table.rows(), records, strict=True):
        yield [*row.cells, *record]


def write(
    file: BinaryIO,
    format: str,
    table: Table,
    added: dict[str, type],
    records: Iterable[list[Any]],
    *,
    escapes_formulas: bool = True,
    keeps_mark: bool = True,
) -> int:
    """Writes each row of `table` with its record, which holds the `added` columns' values.

    Returns how many texts got an apostrophe, so that a spreadsheet does not run them.
    """
    rows, columns = joined(table, records), [*table.columns, *added]
    text = codecs.getwriter("utf-8")(file, "backslashreplace")
    if format in ("csv", "tsv"):
        text.write("\ufeff" * (keeps_mark and table.has_byte_order_mark))
        return _write_delimited(text, format, chain([columns], rows), escapes_formulas)
    if format == "parquet":
        from semkernel.files import parquet

        parquet.write(file, table, added, rows)
    elif format == "xlsx":
        from semkernel.files import xlsx_writing

        xlsx_writing.write(file, table, added, rows)
    else:
        _write_json(text, format, columns, rows)
    return 0


def _write_delimited(text: Any, format: str, rows: Iterable[list[Any]], escapes: bool) -> int:
    writer, n_escaped = csv.writer(text, delimiter="\t" if format == "tsv" else ","), 0
    for row in rows:
        cells = list(map(as_text, row))
        for at in [at for at, cell in enumerate(cells) if escapes and _FORMULA.match(cell)]:
            cells[at], n_escaped = "'" + cells[at], n_escaped + 1
        writer.writerow(cells)
    return n_escaped


def _write_json(text: Any, format: str, columns: list[str], rows: Iterable[list[Any]]) -> None:
    names = distinct_names(columns)
    text.write("[" if format == "json" else "")
    for number, cells in enumerate(rows):
        present = {k: v for k, v in zip(names, cells, strict=True) if v is not Absent.KEY}
        line = as_json(present, depth=-1)  # the row is no part of its cells' depth
        text.write(line + "\n" if format == "jsonl" else f"{',' if number else ''}\n{line}")
    text.write("\n]\n" if format == "json" else "")
