"""Columns of numbers: ready-made probabilities, and raters' shares."""

import math
import re
from collections.abc import Sequence

from semkernel.errors import InputError
from semkernel.files.table import Table, as_text
from semkernel.scoring.labels import is_gap

SHARE_COLUMN = "rater_share"  # a "score" or a "toxicity" may as well be another model's


def probability_columns(table: Table) -> dict[str, int]:
    """Each label's `p_<label>` column. Of a file classified twice, the later set."""
    sets: dict[int, dict[str, int]] = {}
    for index, name in enumerate(table.columns):
        if match := re.fullmatch(r"((?:sk_)*)p_(.+)", name.strip(), re.IGNORECASE):
            sets.setdefault(len(match[1]), {})[match[2]] = index
    found = sets[max(sets)] if sets else {}
    return found if len(found) > 1 else {}


def numbers(table: Table, columns: Sequence[int], rows: Sequence[int]) -> list[list[float]]:
    """Reads some columns as values from 0 to 1; NaN if empty. `0,25` and `25%` both give 0.25."""
    wanted, found = set(rows), []
    for number, row in enumerate(table.rows()):
        if number in wanted:
            texts = [as_text(row.cells[column]).strip() for column in columns]
            values = [_fraction(text) for text in texts]
            if None in values:
                at = values.index(None)
                raise InputError(
                    f"row {number + 1} has {texts[at]!r} under {table.columns[columns[at]]!r}, "
                    "which is no number from 0 to 1"
                )
            found.append([value for value in values if value is not None])
    return found


def rater_shares(table: Table, column: str | None, rows: Sequence[int]) -> list[float] | None:
    """Reads the column that was named, or else `SHARE_COLUMN` if there is one."""
    if column is None and not table.matching(SHARE_COLUMN, ()):
        return None
    at = table.find(column or SHARE_COLUMN, (), "--share-column")
    return [share for [share] in numbers(table, [at], rows)]


def _fraction(text: str) -> float | None:
    if is_gap(text):
        return math.nan
    try:
        value = float(text.replace(",", ".").removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        return None
    return None if value < 0 or value > 1 else value
