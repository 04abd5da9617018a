"""CSV and TSV. Every cell stays a string, so 007 stays 007."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from semkernel.errors import InputError
from semkernel.files import decoding, grid
from semkernel.files.table import MAX_CELL, ReadOptions, Row, Table

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that does not occur


def read(path: Path, format: str, encoding: str, options: ReadOptions) -> Table:
    delimiter = _given_delimiter(path, encoding, options) or _detect(
        path, encoding, format, options
    )
    records = partial(_records, path, encoding, delimiter)
    table = grid.read(path, format, records, options, delimiter)
    if len(table.columns) > 1 and all(name.startswith(" ") for name in table.columns[1:]):
        table = grid.read(path, format, partial(records, is_spaced=True), options, delimiter)
    # Two stray quotes join the rows between them, and look just like a cell of several lines.
    joined = (n for n, row in records() if re.search("[\r\n]", "".join(row.cells)))
    if first := next(joined, 0):
        more = f" and {n:,} more" if (n := sum(1 for _ in joined)) else ""
        table.notes.append(f"quotes join several lines into one row, at line {first:,}{more}")
    return table


def _given_delimiter(path: Path, encoding: str, options: ReadOptions) -> str | None:
    if options.delimiter is None:
        hint = re.fullmatch(r"sep=(.)\r?\n?", next(decoding.lines(path, encoding), ""))  # Excel's
        return hint[1] if hint else None
    delimiter = {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"--delimiter must be one character or 'tab', got {delimiter!r}")
    return delimiter


def _detect(path: Path, encoding: str, format: str, options: ReadOptions) -> str:
    """It splits every row alike, or else finds the text's column, or else splits most alike."""
    merits = {}
    for delimiter in _DELIMITERS:
        top = grid.top_rows(_records(path, encoding, delimiter), options)
        header = top.get(grid.find_header(top, options) or min(top, default=0), [])
        share = sum(len(cells) == len(header) for cells in top.values()) / max(len(top), 1)
        share *= len(header) > 1
        merits[delimiter] = share == 1, options.names_the_text(header), share
    best = [delimiter for delimiter, merit in merits.items() if merit == max(merits.values())]
    usual = "\t" if format == "tsv" else ","
    if not merits[best[0]][-1]:
        return _ONE_COLUMN
    if len(best) > 1 and usual not in best:
        raise InputError(f"its cells may be separated by any of {best}; set --delimiter")
    return usual if usual in best else best[0]


def _records(path: Path, encoding: str, delimiter: str, is_spaced: bool = False) -> grid.Records:
    """After broken quoting, reading goes on at the next line, so that it swallows no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    source, again, taken = decoding.lines(path, encoding), deque[str](), []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(source, "")):
            taken.append(line)
            yield line

    new_reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    reader = new_reader(feed())
    for number in count(1):
        taken.clear()
        problem = None
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(
                    f"the row that begins {taken[0][:40]!r} has a cell of over {MAX_CELL:,} "
                    "characters, or a quote that is never closed"
                ) from None
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, reader = taken[0].rstrip("\r\n").split(delimiter), new_reader(feed())
            # Where commas need no quoting, people write quotes as they stand.
            problem = None if delimiter in ("\t", _ONE_COLUMN) else "broken quotes"
        if taken[0].strip(" \r\n"):
            yield number, Row(cells, problem or decoding.damage("".join(taken)))
