"""What CSV files, sheets and lists of lists share: a header near the top, and ragged rows."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from semkernel.errors import InputError
from semkernel.files.table import MAX_COLUMNS, ReadOptions, Row, Table, as_text

Records = Iterator[tuple[int, Row]]  # with their numbers from 1; blank ones may be missing

Top = dict[int, list[str]]  # the first rows that are not blank, by number

_TOP_ROWS = 200
_MOST_TITLES = 10


def filled_width(cells: Sequence[Any]) -> int:
    """Counts a row's cells up to the last that is not blank."""
    return next((i for i in range(len(cells), 0, -1) if as_text(cells[i - 1]).strip()), 0)


def top_rows(records: Records, options: ReadOptions) -> Top:
    filled = ((n, list(map(as_text, row.cells))) for n, row in records if filled_width(row.cells))
    return dict(islice(filled, _TOP_ROWS + (options.header_row or 0)))


def named_headers(top: Top, options: ReadOptions) -> list[int]:
    """Finds the rows that name the text column, and have nothing but titles above them.

    A title has fewer cells than the header, or is the only line above a blank row.
    """
    if options.header_row is not None:
        return [options.header_row] * options.names_the_text(top.get(options.header_row, []))
    numbers = list(islice(top, _MOST_TITLES + 1))

    def has_only_titles(n: int, above: list[int]) -> bool:
        if above and any(map(str.isdecimal, top[n])):  # data, in which a cell says "tweet"
            return False
        is_set_apart = len(above) == 1 and n - 1 not in top and n + 1 in top
        return is_set_apart or all(_title_width(top[m]) < filled_width(top[n]) for m in above)

    return [
        n
        for place, n in enumerate(numbers)
        if options.names_the_text(top[n]) and has_only_titles(n, numbers[:place])
    ]


def _title_width(cells: list[str]) -> int:
    """Gives 1 for a lone cell wherever it stands. Gaps count, as in a header over pandas' index."""
    return 1 if sum(bool(cell.strip()) for cell in cells) == 1 else filled_width(cells)


def find_header(top: Top, options: ReadOptions) -> int:
    """Gives the row that was named, or the one that names the text column, or else the first."""
    if options.header_row is not None or not top:
        return options.header_row or 0
    found = named_headers(top, options)
    if len(found) > 1:
        raise InputError(f"row {found[0]} or row {found[1]} may be its header; set --header-row")
    if found:
        return found[0]
    first, *below = top
    if filled_width(top[first]) == 1 < max((filled_width(top[n]) for n in below[:2]), default=0):
        raise InputError(
            f"{top[first][0][:60]!r} may be its header or a title; "
            "set --header-row, or give --text-column by name"
        )
    return first


def read(
    path: Path,
    format: str,
    records: Callable[[], Records],
    options: ReadOptions,
    separator: str = ", ",
    least_width: int = 0,
) -> Table:
    """Builds a table from numbered rows: it finds the header, and pads the rows below it.

    A row with more cells than there are columns is unreadable, and its last cell holds them.
    """
    top = top_rows(records(), options)
    header = find_header(top, options)
    if header and header not in top:
        raise InputError(f"--header-row is {header}, which is blank or past the last row")
    width = max([least_width, *(filled_width(cells) for n, cells in top.items() if n >= header)])
    if width > MAX_COLUMNS:
        raise InputError(f"it has over {MAX_COLUMNS:,} columns")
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
