"""A `min_confidence` above which few rows are wrong, by Learn-then-Test (Angelopoulos et al.)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import rel_entr

from semkernel._utils.arrays import Floats, Ints, as_floats
from semkernel.calibration.family_wise import boundary
from semkernel.errors import InputError

DEFAULT_CONFIDENCE_LEVEL = 0.9

_JITTER = 1e-5  # well above how far a text's confidence moves between batches
_MOST_UNSTEADY = 1e-3  # the share of the answered rows that may lie that close to a threshold
_ROUND_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)


@dataclass(frozen=True)
class ErrorBound:
    """A threshold that keeps a bound on the error, or why there is none. It prints as sentences.

    Attributes:
        max_error: the share of the answered rows that may be wrong.
        confidence_level: at most `1 - confidence_level` of samples give a threshold that breaks it.
        n_held_out: the rows on which the thresholds were tested.
        min_confidence: answer the rows whose confidence is at least this. None if out of reach.
        coverage: the share of the held-out rows that it answers; 0 if out of reach.
        observed_error: the share of those that are wrong. None if out of reach.
        answers_needed: if out of reach, about how many answers in all would give an even chance,
            were the classifier to stay as it is. None if even its most confident rows are wrong
            too often.
        reachable_error: if out of reach, the lowest round `max_error` that these rows support, if
            any up to 0.5 is.

    Examples:
        >>> import semkernel as sk
        >>> bound = sk.calibration.bound_error([0.9] * 40, [True] * 40, max_error=0.05)
        >>> bound.min_confidence, bound.answers_needed, bound.reachable_error
        (None, 94, 0.1)
    """

    max_error: float
    confidence_level: float
    n_held_out: int
    min_confidence: float | None = None
    coverage: float = 0.0
    observed_error: float | None = None
    answers_needed: int | None = None
    reachable_error: float | None = None

    def __str__(self) -> str:
        bound, level = _percent(self.max_error), _percent(self.confidence_level)
        rows = f"{self.n_held_out:,} held-out rows"
        if self.min_confidence is not None:
            return (
                f"With {level} confidence, at most {bound} of the answered rows are wrong. "
                f"A min_confidence of {self.min_confidence} answers {self.coverage:.1%} of "
                f"{rows}, and {self.observed_error:.1%} of those are wrong."
            )
        verdict = f"An error of at most {bound}, with {level} confidence, is out of reach on {rows}"
        if self.reachable_error is not None:
            verdict += f", which would support {_percent(self.reachable_error)}"
        if self.answers_needed is not None:
            return f"{verdict}. It would take about {self.answers_needed:,} answers in all."
        return (
            f"{verdict}. Even the most confident are wrong too often, so more answers will help "
            "only if they improve the classifier."
        )


class Sample(NamedTuple):
    """Rows that nothing was fitted on."""

    confidence: Floats
    correct: Ints


class _Cuts(NamedTuple):
    """Thresholds from the highest down, and how many rows each answers."""

    threshold: Floats
    wrong: Ints
    right: Ints


def bound_error(
    confidence: Any,
    correct: Any,
    max_error: float,
    confidence_level: float = DEFAULT_CONFIDENCE_LEVEL,
) -> ErrorBound:
    """The threshold that answers the most rows while it keeps their error within a bound.

    The guarantee holds for any classifier and any N, if the rows are drawn independently from those
    that it will meet, and **nothing was fitted or chosen on them**.

    Args:
        confidence: `[N]` numbers in [0, 1], such as each row's top probability.
        correct: `[N]` booleans, whether each row's prediction is right.
        max_error: the share of the answered rows that may be wrong.
        confidence_level: how sure that must be; from 0.5, and below 1.

    Returns:
        An `ErrorBound`, whose `min_confidence` is None if the bound is out of reach.

    Raises:
        TypeError: an argument is not numeric.
        ValueError: one is out of range, or the shapes differ.

    Examples:
        >>> import numpy as np, semkernel as sk
        >>> confidence = np.repeat([0.9, 0.6], 100)
        >>> bound = sk.calibration.bound_error(confidence, np.arange(200) < 160, max_error=0.05)
        >>> bound.min_confidence, bound.coverage, bound.observed_error
        (0.75, 0.5, 0.0)
    """
    bound = checked_bound(max_error, confidence_level)
    return bound_on_each([_checked_rows(confidence, correct)], *bound)


def bound_on_each(
    samples: Sequence[Sample], max_error: float, confidence_level: float
) -> ErrorBound:
    """Finds the lowest threshold that passes on every sample. The figures are the first one's."""
    thresholds, risk = _thresholds(samples[0].confidence), 1 - confidence_level
    tests = [(len(each.correct), _cuts(each, thresholds)) for each in samples]
    n, cuts = tests[0]

    def passing(bound: float) -> Ints:
        each = [boundary(size, bound, risk).passes(c.wrong, c.right) for size, c in tests]
        return np.flatnonzero(np.all(each, 0))

    if (passed := passing(max_error)).size:
        threshold, wrong, right = (column[passed[-1]].item() for column in cuts)
        coverage, error = (wrong + right) / n, wrong / (wrong + right)
        return ErrorBound(max_error, confidence_level, n, threshold, coverage, error)
    looser = (bound for bound in _ROUND_BOUNDS if bound > max_error and passing(bound).size)
    needed = [_rows_needed(own, max_error, risk) * n / size for size, own in tests if size]
    return ErrorBound(
        max_error, confidence_level, n,
        answers_needed=rounded_up(max(needed)) if max(needed) < math.inf else None,
        reachable_error=next(looser, None),
    )  # fmt: skip


def checked_bound(max_error: Any, confidence_level: Any) -> tuple[float, float]:
    for name, value in (("max_error", max_error), ("confidence_level", confidence_level)):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < max_error < 1:
        raise InputError(f"max_error must lie between 0 and 1, as 0.05 for 5%, got {max_error}")
    if not 0.5 <= confidence_level < 1:  # 0.05 is the chance of failure, given by mistake
        raise InputError(
            f"confidence_level must lie in [0.5, 1), as 0.9 for 90%, got {confidence_level}"
        )
    return float(max_error), float(confidence_level)


def rounded_up(count: float) -> int:
    """Rounds a count up to two digits, which is more than an estimate knows."""
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return math.ceil(count / unit) * unit


def _checked_rows(confidence: Any, correct: Any) -> Sample:
    confidence, correct = as_floats("confidence", confidence), as_floats("correct", correct)
    if confidence.ndim != 1 or not confidence.size or confidence.shape != correct.shape:
        shapes = f"{confidence.shape} and {correct.shape}"
        raise InputError(f"confidence and correct must both have shape [N], N > 0, got {shapes}")
    if (rows := np.flatnonzero(~((confidence >= 0) & (confidence <= 1 + 1e-6)))).size:
        row = rows[0]
        raise InputError(f"confidence must lie in [0, 1], but row {row} has {confidence[row]}")
    if (rows := np.flatnonzero(~np.isin(correct, (0, 1)))).size:
        row = rows[0]
        raise InputError(f"correct must hold True or False, but row {row} has {correct[row]:g}")
    return Sample(confidence.clip(max=1), correct.astype(np.int64))


def _thresholds(confidence: Floats) -> Floats:
    """Lists the thresholds to test, from the highest down to 0.

    They lie midway between neighbours, where jitter cannot carry a mass of ties across.
    """
    rising, n = np.sort(confidence), len(confidence)
    # Rounded so that one can be typed in. The rows are counted afterwards.
    thresholds = np.unique(np.append(0, (rising[:-1] + rising[1:]) / 2).round(6))[::-1]
    above, answered, below = (
        n - np.searchsorted(rising, thresholds + shift) for shift in (_JITTER, 0, -_JITTER)
    )
    steady = (answered > 0) & (below - above <= _MOST_UNSTEADY * answered) | (thresholds == 0)
    return thresholds[steady]


def _cuts(sample: Sample, thresholds: Floats) -> _Cuts:
    """Counts the wrong and the right rows that each threshold answers."""
    order = np.argsort(sample.confidence)
    answered = len(order) - np.searchsorted(sample.confidence[order], thresholds)
    right = np.append(0, sample.correct[order][::-1].cumsum())[answered]
    return _Cuts(thresholds, answered - right, right)


def _rows_needed(cuts: _Cuts, max_error: float, risk: float) -> float:
    """Estimates how many rows would let some threshold pass.

    It uses Chernoff's bound, whose slack about pays for testing every threshold.
    """
    answered = cuts.wrong + cuts.right
    n = answered[-1]
    # The best of many cuts flatters. So tiny ones are left out, and all are drawn to the bound.
    telling = (answered >= min(1 / max_error, n / 4)) & (cuts.wrong < max_error * answered)
    if not telling.any():
        return math.inf
    error = (cuts.wrong + 0.5) / (answered + 0.5 / max_error)
    evidence = answered / n * (rel_entr(error, max_error) + rel_entr(1 - error, 1 - max_error))
    return float(max(-math.log(risk) / evidence[telling].max(), 1.25 * n))


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"
