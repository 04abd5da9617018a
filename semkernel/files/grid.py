"""What CSV files, sheets and lists of lists share: a header near the top, and ragged rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import Any

from semkernel.files.table import ReadOptions, Row, Table, as_text

Records = Iterator[tuple[int, Row]]  # with their numbers from 1; blank ones may be missing

_SAMPLE_ROWS, _HEADER_SEARCH_ROWS = 200, 30
# What exports put above a table: a comment, Excel's delimiter, "Key:" and its value, or a date.
_REMARK = re.compile(r"^#[^\t]|^sep=|:\t(?!.*:$)|\d[-/.]\d\d?[-/.]\d")


def filled_width(cells: Sequence[Any]) -> int:
    return next((i for i in range(len(cells), 0, -1) if as_text(cells[i - 1]).strip()), 0)


def top_rows(records: Records, options: ReadOptions) -> dict[int, list[str]]:
    """The first rows that are not blank, by number."""
    filled = ((n, list(map(as_text, row.cells))) for n, row in records if filled_width(row.cells))
    return dict(islice(filled, _SAMPLE_ROWS + (options.header_row or 0)))


def find_header(top: dict[int, list[str]], options: ReadOptions) -> int:
    """The first row that names the text, or is as wide as most, unless one above is plausible."""
    if options.header_row is not None or not top:
        return options.header_row or 0
    usual, numbers = mode(map(filled_width, top.values())), list(top)[:_HEADER_SEARCH_ROWS]
    full = [n for n in numbers if filled_width(top[n]) >= usual]
    # A title may itself be a word such as "Review".
    untitled = [n for n in numbers if n in full or len(_filled(top[n])) > 1]
    found = ([n for n in untitled if options.names_the_text(top[n])] or full or numbers)[0]
    above, is_apart = numbers[: numbers.index(found)], found - 1 not in top
    if not above or (is_apart and options.text_column):
        return found
    # A title stands apart and is one cell, though a delimiter in it may have split it.
    if above[0] + 1 not in top and sum(cell[:1].strip() != "" for cell in top[above[0]]) <= 1:
        del above[0]
    width = None if is_apart else usual  # an unquoted comma makes data wider than its header
    return next((n for n in above if _could_head(top[n], top[found][:width])), found)


def _could_head(upper: list[str], lower: list[str]) -> bool:
    names = _filled(upper)
    if len(names) > 1 and any(map(str.isdecimal, _filled(lower))):
        return True
    if len(names) <= 2 and _REMARK.search("\t".join(names)):
        return False
    pairs = zip_longest(upper[1:], lower[1:], fillvalue="")  # pandas gives its index no name
    return all(name.strip() or not cell.strip() for name, cell in pairs)


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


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
        raise ValueError(f"--header-row is {header}, which is blank or past the last row")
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
