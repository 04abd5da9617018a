"""What CSV files, sheets and lists of lists share: a header near the top, and ragged rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any

from semkernel.errors import InputError
from semkernel.files.table import ReadOptions, Row, Table, as_text

Records = Iterator[tuple[int, Row]]  # with their numbers from 1; blank ones may be missing

_SAMPLE_ROWS = 200
# What exports put above a table: a comment, Excel's delimiter, "Key:" and its value, or a date.
_REMARK = re.compile(r"^#[^\t]|^sep=|:\t(?!.*:$)|\d[-/.]\d\d?[-/.]\d")


def filled_width(cells: Sequence[Any]) -> int:
    return next((i for i in range(len(cells), 0, -1) if as_text(cells[i - 1]).strip()), 0)


def top_rows(records: Records, options: ReadOptions) -> dict[int, list[str]]:
    """The first rows that are not blank, by number."""
    filled = ((n, list(map(as_text, row.cells))) for n, row in records if filled_width(row.cells))
    return dict(islice(filled, _SAMPLE_ROWS + (options.header_row or 0)))


def find_header(top: dict[int, list[str]], options: ReadOptions) -> int:
    """The row that names the text, unless one above it could be the header."""
    if options.header_row is not None or not top:
        return options.header_row or 0
    usual, first = max(multimode(map(filled_width, top.values()))), min(top)
    names = {n: [cell for cell in cells if cell.strip()] for n, cells in top.items()}
    full = [n for n in top if filled_width(top[n]) >= usual]
    naming = [n for n in top if options.names_the_text(names[n])]
    gapless = [n for n in naming if len(names[n]) == filled_width(top[n]) > 1]

    def is_title_or_remark(n: int) -> bool:
        spans_columns = len(names[n]) == 1 or not all(top[n][1 : filled_width(top[n])])
        is_remark = len(names[n]) <= 2 and _REMARK.search("\t".join(names[n]))
        return bool(is_remark) or (n == first and n not in naming and spans_columns)

    def could_be_one(n: int) -> bool:
        below = top.get(n + 1, [])
        is_split_prose = n in naming and any(cell.startswith(" ") for cell in below[1:])
        is_narrow = len(names[n]) > 1 and bool(below) and not top[n][0].startswith("# ")
        return n in full or is_narrow or is_split_prose

    for n in naming:
        above = [m for m in top if m < n]
        if n not in full or (above and any(map(str.isdecimal, names[n]))):
            continue
        if n - 1 not in top and n + 1 in top and 2 * len(above) <= len(top):  # set apart by a blank
            rivals = [m for m in above if m in full and m in naming]
        else:
            rivals = [m for m in above if m in full or m in gapless]
        if all(map(is_title_or_remark, rivals)):
            return n
    return next(filter(could_be_one, top))  # the earlier, the fewer rows can be lost


def read(
    path: Path,
    format: str,
    records: Callable[[], Records],
    options: ReadOptions,
    separator: str = ", ",
    least_width: int = 0,
) -> Table:
    """A row with more cells than there are columns is unreadable, and its last cell holds them."""
    top = top_rows(records(), options)
    header = find_header(top, options)
    if header and header not in top:
        raise InputError(f"--header-row is {header}, which is blank or past the last row")
    width = max([least_width, *(filled_width(cells) for n, cells in top.items() if n >= header)])
    columns = top.get(header, [])[:width]
    width = max(least_width, len(columns)) if header else width
    columns += [f"column_{i + 1}" for i in range(len(columns), width)]

    def rows() -> Iterator[Row]:
        for cells, problem in (row for number, row in records() if number > header):
            filled = filled_width(cells)
            if filled > width:
                rest = separator.join(map(as_text, cells[width - 1 :]))
                yield Row([*cells[: width - 1], rest], f"{filled} cells for {width} columns")
            elif filled or (width == 1 and cells == [""]):  # a quoted empty text is no blank row
                yield Row([*cells, *[None] * width][:width], problem)

    skipped = f"skipping {header - 1:,} line{'s' * (header > 2)} above the header"
    return Table(path, format, columns, rows, [skipped] * (header > 1), header)
