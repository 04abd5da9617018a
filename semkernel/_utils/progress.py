"""The callback by which long work reports its progress."""

from collections.abc import Callable

# It is told how much further the work has got: a number of texts, or a share of the whole.
Progress = Callable[[float], object]


def no_progress(_: float) -> None:
    """Stands in for the callback where nobody is watching."""
