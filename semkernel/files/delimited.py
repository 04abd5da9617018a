"""CSV and TSV. Every cell stays a string, so 007 stays 007."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from semkernel.errors import InputError
from semkernel.files import decoding, grid
from semkernel.files.table import MAX_CELL, ReadOptions, Row, Table

_DELIMITERS = ",;\t|"
_EXCELS_HINT = re.compile(r"sep=(.)\r?\n?")
_ONE_COLUMN = "\x1f"  # a delimiter that does not occur


def read(path: Path, format: str, encoding: str, options: ReadOptions) -> Table:
    delimiter = _given_delimiter(path, encoding, options) or _detect(path, encoding, options)
    records = partial(_records, path, encoding, delimiter, options)
    table = grid.read(path, format, records, options, delimiter)
    if len(table.columns) > 1 and all(name.startswith(" ") for name in table.columns[1:]):
        table = grid.read(path, format, partial(records, is_spaced=True), options, delimiter)
    joined = (n for n, row in records() if _joins_lines(n, row, delimiter, options))
    if first := next(joined, 0):
        more = f" and {n:,} more" if (n := sum(1 for _ in joined)) else ""
        table.notes.append(f"quotes join several lines into one row, at line {first:,}{more}")
    return table


def format_by_header(path: Path, encoding: str, options: ReadOptions) -> str | None:
    """Gives "csv" or "tsv" if the file begins like a table of several columns."""
    for delimiter, top in _tops(path, encoding, options).items():
        for header in grid.named_headers(top, options):
            # Prose, too, may say "like, comment, subscribe". Then other lines lack commas.
            are_all_split = all(len(cells) > 1 for n, cells in top.items() if n >= header)
            is_first = header == min(top) and not any(x.startswith(" ") for x in top[header])
            if len(top[header]) > 1 and (is_first or (are_all_split and header < max(top))):
                return "tsv" if delimiter == "\t" else "csv"
    return None


def _given_delimiter(path: Path, encoding: str, options: ReadOptions) -> str | None:
    if options.delimiter is None:
        hint = _EXCELS_HINT.fullmatch(next(decoding.lines(path, encoding), ""))
        return hint[1] if hint else None
    delimiter = {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"--delimiter must be one character or 'tab', got {delimiter!r}")
    return delimiter


def _detect(path: Path, encoding: str, options: ReadOptions) -> str:
    """Finds the delimiter that splits the header; or if there is none, each of the first rows."""
    tops = _tops(path, encoding, options)

    def splitting(rows_of: Callable[[grid.Top], Iterable[int]]) -> list[str]:
        widths = {d: [len(top.get(n, [])) for n in rows_of(top)] for d, top in tops.items()}
        return [d for d in tops if min(widths[d], default=0) > 1]

    if any(grid.named_headers(top, options) for top in tops.values()):
        found = splitting(lambda top: grid.named_headers(top, options)[-1:])
    elif (given := options.header_row) is not None:
        found = splitting(lambda top: [given] if given else top)
    else:  # the first row may be a title, of which `find_header` then asks
        found = splitting(lambda top: list(top)[:1]) or splitting(lambda top: list(top)[1:])
    if len(found) > 1:
        raise InputError(f"its cells may be separated by any of {found}; set --delimiter")
    return found[0] if found else _ONE_COLUMN


def _tops(path: Path, encoding: str, options: ReadOptions) -> dict[str, grid.Top]:
    return {d: grid.top_rows(_records(path, encoding, d, options), options) for d in _DELIMITERS}


def _joins_lines(number: int, row: Row, delimiter: str, options: ReadOptions) -> bool:
    """Whether a row has several lines. If each looks like a row, two quotes may be stray ones."""
    if len(lines := re.split("[\r\n]+", delimiter.join(row.cells))) == 1:
        return False
    # In prose a comma comes before a space, the line's end or a number's thousands.
    separator = re.compile(
        "\t" if delimiter == "\t" else rf"{re.escape(delimiter)}(?! |$|\d{{3}}\b)"
    )
    widths = {1 + len(separator.findall(line)) for line in lines}
    if options.quotes is None and widths == {len(row.cells)} != {1}:
        raise InputError(
            f"quotes at line {number:,} join {len(lines):,} lines that look like rows; "
            "set --no-quotes if each line is a row, or --quotes if they are one"
        )
    return True


def _records(
    path: Path, encoding: str, delimiter: str, options: ReadOptions, is_spaced: bool = False
) -> grid.Records:
    """Yields the numbered rows. After broken quoting it goes on at the next line, to lose none."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    source, again, taken = decoding.lines(path, encoding), deque[str](), []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(source, "")):
            taken.append(line)
            yield line

    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    new_reader = partial(
        csv.reader, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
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
        if taken[0].strip(" \r\n") and not (number == 1 and _EXCELS_HINT.fullmatch(taken[0])):
            yield number, Row(cells, problem or decoding.damage("".join(taken)))
