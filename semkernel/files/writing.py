"""Writing a table's own columns, unchanged, followed by new ones."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from semkernel._utils import extras
from semkernel.errors import InputError
from semkernel.files.formats import FORMATS, format_of
from semkernel.files.table import Absent, Table, as_json, as_text, distinct_names

OUTPUT_FORMATS = tuple(format for format in FORMATS if format != "txt")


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
        from semkernel.files import xlsx

        xlsx.check_room(table, n_added)
    return format


def joined(table: Table, records: Iterable[list[Any]]) -> Iterator[list[Any]]:
    for row, record in zip(table.rows(), records, strict=True):
        yield [*row.cells, *record]


def write(
    file: BinaryIO, format: str, table: Table, added: dict[str, type], records: Iterable[list[Any]]
) -> None:
    """`records` holds, for each row of `table`, the values of the `added` columns."""
    rows, columns = joined(table, records), [*table.columns, *added]
    if format == "parquet":
        from semkernel.files import parquet

        return parquet.write(file, table, added, rows)
    if format == "xlsx":
        from semkernel.files import xlsx

        return xlsx.write(file, table, added, rows)
    text = codecs.getwriter("utf-8")(file, "backslashreplace")
    if format in ("csv", "tsv"):
        writer = csv.writer(text, delimiter="\t" if format == "tsv" else ",")
        writer.writerow(columns)
        return writer.writerows([as_text(cell) for cell in cells] for cells in rows)
    names = distinct_names(columns)
    text.write("[" if format == "json" else "")
    for number, cells in enumerate(rows):
        present = {k: v for k, v in zip(names, cells, strict=True) if v is not Absent.KEY}
        line = as_json(present, depth=-1)  # the row is no part of its cells' depth
        text.write(line + "\n" if format == "jsonl" else f"{',' if number else ''}\n{line}")
    text.write("\n]\n" if format == "json" else "")
