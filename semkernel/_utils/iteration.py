"""What `itertools` lacks, at least in Python 3.11."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Counts the first items that two rows have in common."""
    unlike = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unlike, min(len(one), len(other)))


def common_start(rows: Sequence[Sequence[int]]) -> list[int]:
    first, last = min(map(list, rows)), max(map(list, rows))  # no two rows are less alike
    return first[: common_length(first, last)]
