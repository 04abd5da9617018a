"""Checks on the probabilities and answers that metrics and calibrators take, and their bins."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from semkernel.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_SUM_TOLERANCE = 0.02  # leaves room for bfloat16, and for files rounded to a few digits


def as_floats(name: str, values: Any) -> Floats:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    try:
        return np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from error


def checked_probs(probs: Any, name: str = "probs") -> Floats:
    """Gives probabilities as `[N, L]`, whose rows sum to 1. A vector is class 1's, of two."""
    array = as_floats(name, probs)
    if array.ndim not in (1, 2) or len(array) == 0 or array.shape[1:] in ((0,), (1,)):
        raise ValueError(f"{name} must have shape [N] or [N, L], N > 0, L > 1, got {array.shape}")
    outside = ~((array >= 0) & (array <= 1 + 1e-6))
    if outside.any():
        row = np.argwhere(outside)[0, 0]
        raise ValueError(f"{name} must lie in [0, 1], but row {row} has {array[outside][0]}")
    array = array.clip(max=1)
    if array.ndim == 1:
        return np.stack([1 - array, array], 1)
    sums = array.sum(1, keepdims=True)
    if (wrong := np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE)).size:
        raise ValueError(
            f"rows of {name} must sum to 1; row {wrong[0]} gives {sums[wrong[0], 0]:g}"
        )
    return array / np.where(abs(sums - 1) > 1e-12, sums, 1)


def checked_pair(probs: Any, y: Any) -> tuple[Floats, Ints]:
    array, answers = checked_probs(probs), as_floats("y", y)
    if answers.shape != array.shape[:1]:
        raise ValueError(f"y must have shape ({len(array)},) to match probs, got {answers.shape}")
    if (wrong := answers[~np.isin(answers, range(array.shape[1]))]).size:
        raise ValueError(f"y must hold class numbers 0 to {array.shape[1] - 1}, got {wrong[0]:g}")
    return array, answers.astype(np.int64)


def checked_count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, got {value!r}")
    return int(value)


def equal_width_edges(bins: int) -> Floats:
    return np.arange(1, bins) / bins


def equal_mass_edges(values: Floats, bins: int) -> Floats:
    """Up to `bins - 1` inner edges. Equal values share a bin, and no bin is empty."""
    distinct = np.unique(values)
    parts = np.array_split(np.sort(values), min(bins, len(values)))
    lasts = np.unique(np.searchsorted(distinct, [part[-1] for part in parts]))[:-1]
    low, high = distinct[lasts], distinct[lasts + 1]
    return np.maximum((low + high) / 2, np.nextafter(low, np.inf))


def bin_of(values: Floats, edges: Floats) -> Ints:
    """Gives each value's bin, which includes its lower edge. Only inner edges are given."""
    return np.searchsorted(edges, values, side="right")


def bin_means(values: Any, bins: Ints, n_bins: int) -> Floats:
    """Gives the mean of the values in each bin; NaN for an empty one."""
    counts = np.bincount(bins, minlength=n_bins)
    return np.bincount(bins, values, n_bins) / np.where(counts > 0, counts, np.nan)
