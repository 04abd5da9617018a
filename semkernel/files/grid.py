"""What CSV files and sheets share: a header somewhere near the top, and ragged rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from semkernel.files.table import HEADER_SEARCH_ROWS, ReadOptions, Row, as_text

SAMPLE_ROWS = 200


class Grid(NamedTuple):
    columns: list[str]
    rows: Callable[[], Iterator[Row]]  # those below the header, each as wide as it


def filled_width(cells: Sequence[Any]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if as_text(cell).strip()), default=0)


def find_header(sample: Sequence[Sequence[Any]], options: ReadOptions) -> int | None:
    """The first row that names the text column, or else the first that is no mere title."""
    if options.header_row is not None:
        return options.header_row - 1 if options.header_row else None
    widths = [filled_width(cells) for cells in sample]
    usual = Counter(filter(None, widths)).most_common(1)[0][0] if any(widths) else 0
    top = range(min(len(sample), HEADER_SEARCH_ROWS))
    named = [i for i in top if options.names_the_text(sample[i])]
    # A title may itself be a word such as "Review".
    full = [i for i in top if widths[i] >= usual > 0]
    filled = [i for i in named if i in full] or named or full
    return filled[0] if filled else None


def with_header(records: Callable[[], Iterator[Row]], options: ReadOptions, separator: str) -> Grid:
    sample = [row.cells for row in islice(records(), SAMPLE_ROWS + (options.header_row or 0))]
    header = find_header(sample, options)
    if header is None:
        width = max(map(filled_width, sample), default=0)
        columns, start = [f"column_{i + 1}" for i in range(width)], 0
    elif header < len(sample):
        width = max(map(filled_width, sample[header:]))
        columns, start = [as_text(cell) for cell in sample[header][:width]], header + 1
    else:
        raise ValueError(f"--header-row is {options.header_row}, past the last row")

    def rows() -> Iterator[Row]:
        width = len(columns)
        for cells, problem in islice(records(), start, None):
            filled = filled_width(cells)
            if filled > width:
                rest = separator.join(map(as_text, cells[width - 1 :]))
                yield Row([*cells[: width - 1], rest], f"{filled} cells for {width} columns")
            elif filled or (width == 1 and cells == [""]):  # a quoted empty text is no blank row
                yield Row([*cells, *[None] * width][:width], problem)

    return Grid(columns, rows)
