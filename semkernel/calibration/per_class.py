"""Calibrators that fit a curve to each class against the rest, or one to the top label."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from semkernel._utils.arrays import Floats, Ints, checked_count
from semkernel.calibration import curves
from semkernel.calibration.base import Calibrator
from semkernel.calibration.curves import Curve

_FLOOR = 1e-6  # a curve may reach 0, but a few rows never prove a class impossible


class Observed(NamedTuple):
    """What a curve is fitted to."""

    scores: Floats
    outcomes: Floats  # 0 or 1


def scores_and_outcomes(probs: Floats, y: Ints, top_label: bool) -> list[Observed]:
    """Gives what each curve is fitted to: each class against the rest, or the top label."""
    if top_label:
        return [Observed(probs.max(1), (probs.argmax(1) == y).astype(float))]
    return [Observed(scores, (y == label).astype(float)) for label, scores in enumerate(probs.T)]


class _CurveCalibrator(Calibrator):
    curves_: list[Curve]

    def __init__(self, *, top_label: bool = False) -> None:
        self.top_label = top_label

    @abstractmethod
    def _fit_curve(self, scores: Floats, outcomes: Floats) -> Curve: ...

    def _fit(self, probs: Floats, y: Ints) -> None:
        pairs = scores_and_outcomes(probs, y, self.top_label)
        self.curves_ = [self._fit_curve(*pair) for pair in pairs]

    def _transform(self, probs: Floats) -> Floats:
        if not self.top_label:
            columns = [curves.apply(*pair) for pair in zip(self.curves_, probs.T, strict=True)]
            result = np.stack(columns, 1).clip(min=_FLOOR)
            return result / result.sum(1, keepdims=True)
        return with_top(probs, curves.apply(self.curves_[0], probs.max(1))[:, None])


def with_top(probs: Floats, top: Floats) -> Floats:
    """Sets each row's top probability to `top`, and keeps its prediction.

    The other labels share what is left, flattened as far as needed to stay below it.
    """
    n = probs.shape[1]
    top = top.clip(1 / n + _FLOOR, 1 - _FLOOR)
    is_top = np.arange(n) == probs.argmax(1)[:, None]
    others = np.where(is_top, 0, probs.clip(min=curves.EPSILON))
    even = (1 - top) / (n - 1)
    tilt = (1 - top) * others / others.sum(1, keepdims=True) - even
    room = top - even - _FLOOR / 2
    return np.where(is_top, top, even + tilt * room / np.maximum(tilt.max(1, keepdims=True), room))


class _BinningCalibrator(_CurveCalibrator):
    def __init__(self, *, bins: int = 10, top_label: bool = False) -> None:
        super().__init__(top_label=top_label)
        self.bins = checked_count("bins", bins)


class Platt(_CurveCalibrator):
    """`sigmoid(a * logit(p) + b)`, by maximum likelihood with Platt's smoothed targets.

    Args:
        top_label: fit one curve to the top probability, which keeps the prediction, in place of one
            for each class.

    Examples:
        >>> from semkernel.calibration import Platt
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> Platt().fit(probs, y).transform([0.99]).round(2)
        array([0.67])
    """

    def _fit_curve(self, scores: Floats, outcomes: Floats) -> Curve:
        return curves.platt(scores, outcomes)


class Isotonic(_CurveCalibrator):
    """The best curve that never falls. It needs about a thousand rows.

    Args:
        top_label: as for `Platt`.

    Examples:
        >>> from semkernel.calibration import Isotonic
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> Isotonic().fit(probs, y).transform([0.99]).round(2)
        array([0.75])
    """

    def _fit_curve(self, scores: Floats, outcomes: Floats) -> Curve:
        return curves.isotonic(scores, outcomes)


class Histogram(_BinningCalibrator):
    """The observed share in each bin.

    Args:
        bins: how many bins of equal mass.
        top_label: as for `Platt`.

    Raises:
        ValueError: `bins` is not a whole number of at least 1.

    Examples:
        >>> from semkernel.calibration import Histogram
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> Histogram(bins=2).fit(probs, y).transform([0.8]).round(2)
        array([0.75])
    """

    def _fit_curve(self, scores: Floats, outcomes: Floats) -> Curve:
        return curves.histogram(scores, outcomes, self.bins)


class PlattBinning(_BinningCalibrator):
    """A sigmoid, then its mean in each bin (Kumar, Liang and Ma, 2019).

    Args:
        bins: how many bins of equal mass.
        top_label: as for `Platt`.

    Raises:
        ValueError: `bins` is not a whole number of at least 1.

    Examples:
        >>> from semkernel.calibration import PlattBinning
        >>> probs, y = [0.99] * 4 + [0.01] * 4, [1, 1, 1, 0, 0, 0, 0, 1]  # 3 in 4 are right
        >>> PlattBinning(bins=2).fit(probs, y).transform([0.8]).round(2)
        array([0.75])
    """

    def _fit_curve(self, scores: Floats, outcomes: Floats) -> Curve:
        return curves.platt_binning(scores, outcomes, self.bins)
