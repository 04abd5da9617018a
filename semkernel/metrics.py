"""How good probabilities are.

`probs` is `[N, L]`, or for two classes `[N]`, the probability of class 1. `y` holds N class
numbers. Arrays, tensors and lists all serve.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn import metrics as sklearn_metrics

from semkernel._utils import arrays
from semkernel._utils.arrays import Floats, Ints, checked_count, checked_pair, checked_probs

Strategy = Literal["width", "mass"]


class Reliability(NamedTuple):
    """For each bin that holds any rows."""

    count: Ints  # type: ignore[assignment]
    confidence: Floats
    accuracy: Floats


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def ece(probs: Any, y: Any, *, bins: int = 15, strategy: Strategy = "width") -> float:
    """Expected calibration error of the top label, in bins of equal `"width"` or `"mass"`."""
    return _mean_gap(reliability(probs, y, bins=bins, strategy=strategy))


def classwise_ece(probs: Any, y: Any, *, bins: int = 15, strategy: Strategy = "width") -> float:
    """The calibration error of each class's own probability, averaged over the classes."""
    probs, y = checked_pair(probs, y)
    binned = (_binned(p, y == label, bins, strategy) for label, p in enumerate(probs.T))
    return float(np.mean([_mean_gap(each) for each in binned]))


def reliability(probs: Any, y: Any, *, bins: int = 15, strategy: Strategy = "width") -> Reliability:
    """What a reliability diagram shows."""
    probs, y = checked_pair(probs, y)
    return _binned(probs.max(1), probs.argmax(1) == y, bins, strategy)


def noise_floor(
    probs: Any, *, bins: int = 15, strategy: Strategy = "width", draws: int = 200, seed: int = 0
) -> float:
    """The ECE that these probabilities would show if the answers were drawn from them."""
    confidence = checked_probs(probs).max(1)
    rng = np.random.default_rng(seed)
    outcomes = (
        rng.random(len(confidence)) < confidence for _ in range(checked_count("draws", draws))
    )
    return float(np.mean([_mean_gap(_binned(confidence, hit, bins, strategy)) for hit in outcomes]))


def brier(probs: Any, y: Any) -> float:
    """Squared error summed over the classes, so from 0 to 2 even for two classes."""
    probs, y = checked_pair(probs, y)
    labels = range(probs.shape[1])
    return float(sklearn_metrics.brier_score_loss(y, probs, labels=labels, scale_by_half=False))


def nll(probs: Any, y: Any) -> float:
    """Negative log-likelihood in nats. A probability of 0 counts as 2e-16, which costs 36."""
    probs, y = checked_pair(probs, y)
    return float(sklearn_metrics.log_loss(y, probs, labels=range(probs.shape[1])))


def accuracy(probs: Any, y: Any) -> float:
    probs, y = checked_pair(probs, y)
    return float(sklearn_metrics.accuracy_score(y, probs.argmax(1)))


def macro_f1(probs: Any, y: Any) -> float:
    """Averaged over the classes that occur as an answer or as a prediction."""
    probs, y = checked_pair(probs, y)
    return float(sklearn_metrics.f1_score(y, probs.argmax(1), average="macro", zero_division=0))


def auroc(probs: Any, y: Any) -> float:
    """One against the rest, averaged over the classes in `y`; NaN if there is only one."""
    probs, y = checked_pair(probs, y)
    if len(present := np.unique(y)) < 2:
        return float("nan")
    return float(sklearn_metrics.roc_auc_score(y[:, None] == present, probs[:, present]))


def rater_distance(probs: Any, shares: Any) -> float:
    """Mean total variation distance to the raters' shares; for two classes, `|p - share|`."""
    probs, shares = checked_probs(probs), checked_probs(shares, "shares")
    if probs.shape != shares.shape:
        raise ValueError(f"shares must have the shape of probs, {probs.shape}, got {shares.shape}")
    return float(abs(probs - shares).sum(1).mean() / 2)


def bootstrap(
    metric: Callable[[Floats, Floats], float],
    probs: Any,
    y: Any,
    *,
    resamples: int = 1000,
    level: float = 0.95,
    seed: int = 0,
) -> Interval:
    """`metric(probs, y)` with its percentile interval over rows drawn with replacement."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, got {level}")
    probs, y = checked_probs(probs), arrays.as_floats("y", y)
    value, rng = metric(probs, y), np.random.default_rng(seed)
    draws = (
        rng.integers(len(y), size=len(y)) for _ in range(checked_count("resamples", resamples))
    )
    values = np.array([metric(probs[rows], y[rows]) for rows in draws])
    if np.isnan(values).all():
        return Interval(value, float("nan"), float("nan"))
    low, high = np.nanquantile(values, [(1 - level) / 2, (1 + level) / 2])
    return Interval(value, float(low), float(high))


def _binned(scores: Floats, hits: Any, bins: int, strategy: Strategy) -> Reliability:
    bins = checked_count("bins", bins)
    if strategy not in ("width", "mass"):
        raise ValueError(f"strategy must be 'width' or 'mass', got {strategy!r}")
    by_width = strategy == "width"
    edges = arrays.equal_width_edges(bins) if by_width else arrays.equal_mass_edges(scores, bins)
    index = arrays.bin_of(scores, edges)
    count = np.bincount(index, minlength=bins)
    means = (arrays.bin_means(values, index, bins)[count > 0] for values in (scores, hits))
    return Reliability(count[count > 0], *means)


def _mean_gap(bins: Reliability) -> float:
    return float(np.average(abs(bins.accuracy - bins.confidence), weights=bins.count))
