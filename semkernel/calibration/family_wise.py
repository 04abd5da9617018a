"""An exact binomial test of every threshold at once.

Lowering a threshold takes in rows one by one: a walk in which each step is right or wrong. The
hardest classifier to refuse is the one that errs at exactly `max_error`, whatever its confidence.
So the p-values are held to the highest level at which that one walk seldom passes anywhere. No
order of the thresholds is assumed, and they may be chosen from the rows.

Why no classifier passes wrongly more often: say that a threshold which takes in a share u of all
rows lets in a share W(u) of them that are wrong, and R(u) that are right. Give each row a uniform
number U, and call it taken in and wrong if U <= W(u), and taken in and right if U >= 1 - R(u). The
hardest classifier has W(u) = a u and R(u) = (1 - a) u, with a for `max_error`. Wherever another's
error exceeds a, the same numbers give it no fewer wrong rows and no more right ones. So if it
passes there, the hardest one does too.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import convolve
from scipy.stats import binom, nbinom

from semkernel._utils.arrays import Ints

_HALVINGS = 10  # of the level's logarithm, which finds the level to within 1%
# Each count of mistakes up to 50, and then steps of 2%, which bounds the time on many rows.
_MISTAKES = np.unique(np.append(0, 1.02 ** np.arange(1000)).astype(np.int64))


class Boundary(NamedTuple):
    """A threshold passes with at most `wrong[i]` wrong rows and at least `right[i]` right ones."""

    level: float  # that each pair's p-value is within
    wrong: Ints
    right: Ints

    def passes(self, wrong: Ints, right: Ints) -> Any:
        return right >= np.append(self.right, np.inf)[np.searchsorted(self.wrong, wrong)]


@functools.lru_cache(256)
def boundary(n_rows: int, max_error: float, risk: float) -> Boundary:
    """Finds the most lenient boundary that a threshold above `max_error` seldom passes.

    The chance that any does is at most `risk`.
    """
    wrong = _MISTAKES[: np.searchsorted(_MISTAKES, max_error * n_rows)]

    def at(level: float) -> Boundary:
        right = nbinom.isf(level, wrong + 1, max_error) + 1  # where the binomial tail falls to it
        fits = wrong + right <= n_rows
        return Boundary(level, wrong[fits], right[fits].astype(np.int64))

    if chance_to_pass(lenient := at(risk), max_error) <= risk:
        return lenient
    safe, unsafe = risk / len(wrong), risk  # Bonferroni's level is safe
    for _ in range(_HALVINGS):
        level = (safe * unsafe) ** 0.5
        is_safe = chance_to_pass(at(level), max_error) <= risk
        safe, unsafe = (level, unsafe) if is_safe else (safe, level)
    return at(safe)


def chance_to_pass(boundary: Boundary, error: float) -> float:
    """Computes the chance that a walk ever passes, if each row is wrong with the chance `error`."""
    size = boundary.wrong.max(initial=0) + 1  # a walk with more mistakes never passes
    walking, passed = np.eye(1, size)[0], 0.0  # by the number of mistakes so far
    strides = np.diff(boundary.wrong + boundary.right, prepend=0)
    for wrong, stride in zip(boundary.wrong, strides, strict=True):
        further = binom.pmf(np.arange(min(size, stride + 1)), stride, error)
        walking = convolve(walking, further)[:size]
        passed += walking[: wrong + 1].sum()
        walking[: wrong + 1] = 0
    return passed
