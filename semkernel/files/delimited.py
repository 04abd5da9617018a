"""CSV and TSV. Every cell stays a string, so 007 stays 007."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from semkernel.files import decoding, grid
from semkernel.files.table import MAX_CELL, ReadOptions, Row, Table

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that does not occur


class _Merit(NamedTuple):
    """Of a delimiter, weightiest first."""

    names_the_text: bool
    splits_the_header: bool
    share_of_matching_rows: float


def read(path: Path, format: str, encoding: str, options: ReadOptions) -> Table:
    delimiter = _given_delimiter(path, encoding, options) or _detect(
        path, encoding, format, options
    )
    columns, rows = grid.with_header(
        lambda: _records(path, encoding, delimiter), options, delimiter
    )
    return Table(path, format, columns, rows, encoding=encoding)


def _given_delimiter(path: Path, encoding: str, options: ReadOptions) -> str | None:
    if options.delimiter is None:
        hint = re.fullmatch(r"sep=(.)\r?\n?", next(decoding.lines(path, encoding), ""))  # Excel's
        return hint[1] if hint else None
    delimiter = {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"--delimiter must be one character or 'tab', got {delimiter!r}")
    return delimiter


def _detect(path: Path, encoding: str, format: str, options: ReadOptions) -> str:
    """The delimiter under which the header names the text, and most rows match the header."""
    merits = {}
    for delimiter in _DELIMITERS:
        sample = [
            row.cells for row in islice(_records(path, encoding, delimiter), grid.SAMPLE_ROWS)
        ]
        header = next(iter(sample[grid.find_header(sample, options) or 0 :]), [])
        matching = sum(len(cells) == len(header) for cells in sample) / max(len(sample), 1)
        merits[delimiter] = _Merit(options.names_the_text(header), len(header) > 1, matching)
    best = [delimiter for delimiter, merit in merits.items() if merit == max(merits.values())]
    usual = "\t" if format == "tsv" else ","
    if not merits[best[0]].splits_the_header:
        return _ONE_COLUMN
    if len(best) > 1 and usual not in best:
        raise ValueError(f"its cells may be separated by any of {best}; set --delimiter")
    return usual if usual in best else best[0]


def _records(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    """After broken quoting, reading goes on at the next line, so that it swallows no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    source, again, taken = decoding.lines(path, encoding), deque[str](), []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(source, "")):
            taken.append(line)
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise ValueError(
                    f"the row that begins {taken[0][:40]!r} has a cell of over {MAX_CELL:,} "
                    "characters, or a quote that is never closed"
                ) from None
            again.extendleft(reversed(taken[1:]))
            cells = taken[0].rstrip("\r\n").split(delimiter)
            # Where commas need no quoting, people write quotes as they stand.
            problem = None if delimiter in ("\t", _ONE_COLUMN) else "broken quotes"
            yield Row(cells, problem or decoding.damage(taken[0]))
            reader = csv.reader(feed(), delimiter=delimiter, strict=True)
            continue
        if cells is None:
            return
        yield Row(cells if taken[0].strip(" \r\n") else [], decoding.damage("".join(taken)))
