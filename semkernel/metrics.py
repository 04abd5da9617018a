"""Measures of how good probabilities are.

Each metric takes arrays, tensors or lists, and raises `ValueError` if their shapes do not match
or a value is out of range. They equal scikit-learn's, whose checks would take most of a bootstrap.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.stats import rankdata

from semkernel._utils import arrays, splits
from semkernel._utils.arrays import Floats, Ints, checked_count, checked_pair, checked_probs
from semkernel.errors import InputError

Strategy = Literal["width", "mass"]

# Noise in a bin raises ECE, and a resample holds twice the noise. That shows only √2 - 1 of the
# bias of a calibrated model, and less where bins have few rows.
_MOST_BIAS_PER_BIAS_SEEN = 3


class Reliability(NamedTuple):
    """What `reliability` returns, with an entry for each bin that holds any rows.

    Attributes:
        count: `[bins]`, the rows in it.
        confidence: `[bins]`, their mean top probability.
        accuracy: `[bins]`, the share of them whose top label is right.
    """

    count: Ints  # type: ignore[assignment]
    confidence: Floats
    accuracy: Floats


class Interval(NamedTuple):
    """What `bootstrap` returns.

    Attributes:
        value: the metric on all the rows.
        low, high: the ends of its interval, which holds `value`.
    """

    value: float
    low: float
    high: float


def ece(
    probs: Any, y: Any, *, classes: Any = None, bins: int = 15, strategy: Strategy = "width"
) -> float:
    """Expected calibration error of the top label.

    Args:
        probs: `[N, L]`, or `[N]` for the second of two classes.
        y: `[N]` class numbers, or with `classes` labels.
        classes: the L labels in the order of the columns, such as a classifier's `classes_`.
        bins: how many bins.
        strategy: whether they have equal `"width"` or equal `"mass"`.

    Returns:
        The gap between confidence and accuracy in each bin, averaged over the rows.

    Examples:
        >>> import semkernel as sk
        >>> round(sk.metrics.ece([0.9] * 4, [1, 1, 0, 0]), 3)
        0.4
    """
    return _mean_gap(reliability(probs, y, classes=classes, bins=bins, strategy=strategy))


def classwise_ece(
    probs: Any, y: Any, *, classes: Any = None, bins: int = 15, strategy: Strategy = "width"
) -> float:
    """The calibration error of each class's own probability.

    Args:
        probs, y, classes, bins, strategy: as for `ece`.

    Returns:
        Its mean over the classes.

    Examples:
        >>> import semkernel as sk
        >>> round(sk.metrics.classwise_ece([[0.5, 0.25, 0.25]] * 2, [0, 1]), 3)
        0.167
    """
    probs, y = _numbered(probs, y, classes)
    if strategy == "width":  # all classes share their edges, and so are binned at once
        index = arrays.bin_of(probs, arrays.equal_width_edges(checked_count("bins", bins)))
        gaps = (y[:, None] == range(probs.shape[1])) - probs
        sums = np.bincount((index + bins * np.arange(probs.shape[1])).ravel(), gaps.ravel())
        return float(abs(sums).sum() / probs.size)
    binned = (_binned(p, y == label, bins, strategy) for label, p in enumerate(probs.T))
    return float(np.mean([_mean_gap(each) for each in binned]))


def reliability(
    probs: Any, y: Any, *, classes: Any = None, bins: int = 15, strategy: Strategy = "width"
) -> Reliability:
    """What a reliability diagram shows.

    Args:
        probs, y, classes, bins, strategy: as for `ece`.

    Returns:
        A `Reliability`.

    Examples:
        >>> import semkernel as sk
        >>> sk.metrics.reliability([0.9] * 4, [1, 1, 0, 0]).accuracy
        array([0.5])
    """
    probs, y = _numbered(probs, y, classes)
    return _binned(probs.max(1), probs.argmax(1) == y, bins, strategy)


def noise_floor(
    probs: Any, *, bins: int = 15, strategy: Strategy = "width", draws: int = 200, seed: int = 0
) -> float:
    """The ECE that these probabilities would show if the answers were drawn from them.

    Args:
        probs, bins, strategy: as for `ece`.
        draws: how many sets of answers to draw.
        seed: for the draws.

    Returns:
        The mean ECE over the draws. An ECE near it cannot be told from perfect.

    Examples:
        >>> import semkernel as sk
        >>> round(sk.metrics.noise_floor([0.8] * 100), 2)
        0.03
    """
    confidence = checked_probs(probs).max(1)
    rng = np.random.default_rng(seed)
    outcomes = (
        rng.random(len(confidence)) < confidence for _ in range(checked_count("draws", draws))
    )
    return float(np.mean([_mean_gap(_binned(confidence, hit, bins, strategy)) for hit in outcomes]))


def brier(probs: Any, y: Any, *, classes: Any = None) -> float:
    """The Brier score.

    Args:
        probs, y, classes: as for `ece`.

    Returns:
        Squared error summed over the classes, so from 0 to 2 even for two classes.

    Examples:
        >>> import semkernel as sk
        >>> sk.metrics.brier([0.75, 0.25], [1, 0])
        0.125
        >>> sk.metrics.brier([[0.75, 0.25]], ["joy"], classes=["joy", "fear"])
        0.125
    """
    probs, y = _numbered(probs, y, classes)
    return float(((probs - (y[:, None] == range(probs.shape[1]))) ** 2).sum(1).mean())


def nll(probs: Any, y: Any, *, classes: Any = None) -> float:
    """Negative log-likelihood.

    Args:
        probs, y, classes: as for `ece`.

    Returns:
        Its mean in nats. A probability of 0 counts as 2e-16, which costs 36.

    Examples:
        >>> import semkernel as sk
        >>> round(sk.metrics.nll([0.5, 0.5], [1, 0]), 3)
        0.693
    """
    probs, y = _numbered(probs, y, classes)
    return float(-np.log(probs[np.arange(len(y)), y].clip(min=np.finfo(float).eps)).mean())


def accuracy(probs: Any, y: Any, *, classes: Any = None) -> float:
    """How often the top label is right.

    Args:
        probs, y, classes: as for `ece`.

    Returns:
        The share of rows, from 0 to 1.

    Examples:
        >>> import semkernel as sk
        >>> sk.metrics.accuracy([[0.9, 0.1], [0.6, 0.4]], [0, 1])
        0.5
    """
    probs, y = _numbered(probs, y, classes)
    return float(np.mean(probs.argmax(1) == y))


def macro_f1(probs: Any, y: Any, *, classes: Any = None) -> float:
    """The F1 score of the top label.

    Args:
        probs, y, classes: as for `ece`.

    Returns:
        Its mean over the classes that occur as an answer or as a prediction.

    Examples:
        >>> import semkernel as sk
        >>> round(sk.metrics.macro_f1([0.9, 0.8], [1, 0]), 3)
        0.333
    """
    probs, y = _numbered(probs, y, classes)
    predicted = probs.argmax(1)
    sizes = np.bincount(np.append(y, predicted))
    hits = np.bincount(y[y == predicted], minlength=len(sizes))
    return float(np.mean(2 * hits[sizes > 0] / sizes[sizes > 0]))


def auroc(probs: Any, y: Any, *, classes: Any = None) -> float:
    """The area under the ROC curve, for each class against the rest.

    Args:
        probs, y, classes: as for `ece`.

    Returns:
        Its mean over the classes in `y`; NaN if there is only one.

    Examples:
        >>> import semkernel as sk
        >>> sk.metrics.auroc([0.9, 0.6, 0.7, 0.2], [1, 1, 0, 0])
        0.75
    """
    probs, y = _numbered(probs, y, classes)
    if len(present := np.unique(y)) < 2:
        return float("nan")
    is_class, ranks = y[:, None] == present, rankdata(probs[:, present], axis=0)
    n = is_class.sum(0)
    return float(np.mean(((ranks * is_class).sum(0) - n * (n + 1) / 2) / (n * (len(y) - n))))


def rater_distance(probs: Any, shares: Any) -> float:
    """How far the probabilities lie from the shares of raters who chose each class.

    Args:
        probs: `[N, L]`, or `[N]` for the second of two classes.
        shares: in the same shape.

    Returns:
        The mean total variation distance, which for two classes is that of `|p - share|`.

    Examples:
        >>> import semkernel as sk
        >>> sk.metrics.rater_distance([0.75], [0.5])
        0.25
    """
    probs, shares = checked_probs(probs), checked_probs(shares, "shares")
    if probs.shape != shares.shape:
        raise ValueError(f"shares must have the shape of probs, {probs.shape}, got {shares.shape}")
    return float(abs(probs - shares).sum(1).mean() / 2)


def bootstrap(
    metric: Callable[[Floats, Floats], float],
    probs: Any,
    y: Any,
    *,
    classes: Any = None,
    groups: Any = None,
    resamples: int = 1000,
    level: float = 0.95,
    seed: int = 0,
) -> Interval:
    """A metric with its percentile interval, over rows drawn with replacement.

    Few rows bias some metrics, as they raise ECE and lower macro-F1, and resampling does so again.
    Where the draws show a bias, the interval is moved back onto the value, and lengthened on the
    side where the truth then lies.

    Args:
        metric: a function of `probs` and `y`, such as `brier`.
        probs: `[N, L]`, or `[N]` for the second of two classes.
        y: what `metric` takes: `[N]` class numbers, or raters' shares; or with `classes` labels.
        classes: the L labels in the order of the columns, such as a classifier's `classes_`.
            `metric` is then given class numbers.
        groups: `[N]` keys, such as the texts. Rows that share one are drawn together.
        resamples: how many times to draw N rows.
        level: the interval's coverage, between 0 and 1.
        seed: for the draws.

    Returns:
        An `Interval`, with `low <= value <= high`. Its ends are NaN if the metric is.

    Examples:
        >>> import semkernel as sk
        >>> probs, y = [0.9, 0.6, 0.7, 0.2] * 10, [1, 1, 0, 0] * 10
        >>> value, low, high = sk.metrics.bootstrap(sk.metrics.accuracy, probs, y, resamples=100)
        >>> value, low < value < high
        (0.75, True)
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, got {level}")
    probs = checked_probs(probs)
    y = _as_numbers(y, classes, probs.shape[1])
    value, keys = metric(probs, y), range(len(y)) if groups is None else _listed("groups", groups)
    if len(keys) != len(y):
        raise ValueError(f"groups must have an entry for each of {len(y)} rows, got {len(keys)}")
    draws = splits.resamples(keys, checked_count("resamples", resamples), seed)
    values = np.array([metric(probs[rows], y[rows]) for rows in draws])
    if np.isnan(value) or np.isnan(values).all():
        return Interval(value, float("nan"), float("nan"))
    return _interval(value, values[~np.isnan(values)], level)


def _interval(value: float, draws: Floats, level: float) -> Interval:
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2])
    bias = draws.mean() - value
    if abs(bias) > 3 * draws.std() / np.sqrt(len(draws)):  # more than the draws' own noise
        reach = _MOST_BIAS_PER_BIAS_SEEN * bias
        low, high = low - bias - max(reach, 0), high - bias - min(reach, 0)
        # Most metrics end at 0, and many at 1: pass neither unless a draw does.
        low = max(low, 0) if draws.min() >= 0 else low
        high = min(high, 1) if draws.max() <= 1 else high
    # A narrow interval of skewed draws may still miss their mean.
    return Interval(value, float(min(low, value)), float(max(high, value)))


def _numbered(probs: Any, y: Any, classes: Any) -> tuple[Floats, Ints]:
    probs = checked_probs(probs)
    return checked_pair(probs, _as_numbers(y, classes, probs.shape[1]))


def _as_numbers(y: Any, classes: Any, n_columns: int) -> Floats:
    if classes is None:
        try:
            return arrays.as_floats("y", y)
        except TypeError as error:
            advice = "for labels, pass classes= with the labels in the order of the columns"
            raise TypeError(f"{error}; {advice}") from None
    labels, answers = _listed("classes", classes), _listed("y", y)
    column_of = {label: column for column, label in enumerate(labels)}
    if not len(labels) == len(column_of) == n_columns:
        raise InputError(f"classes must name each of the {n_columns} columns once, got {labels}")
    for row, answer in enumerate(answers):
        if answer not in column_of:
            raise InputError(f"y[{row}] is {answer!r}, which is not one of the classes: {labels}")
    return np.array([column_of[answer] for answer in answers], dtype=float)


def _listed(name: str, given: Any) -> list[Any]:
    """As Python's own scalars, since a tensor hashes by its address."""
    is_ordered = isinstance(given, Iterable) and not isinstance(given, (str, bytes, set, frozenset))
    if is_ordered and getattr(given, "ndim", 1) == 1:
        labels = [each.tolist() if hasattr(each, "tolist") else each for each in given]
        if not any(isinstance(each, list) for each in labels):
            return labels
    raise TypeError(f"{name} must be a flat list of labels, got {given!r:.60}")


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
