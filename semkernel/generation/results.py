"""A sequence's probabilities by label."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class LabelResult(NamedTuple):
    """One sequence's probabilities for one set of labels. The processors' `results` give these.

    Attributes:
        prediction: the likeliest label, which is the one that greedy search writes. None if the
            sequence ended before it, and then all numbers are NaN.
        probs: by label, as they were given.
        label_mass: the probability that the model put on the labels' own spellings.
        expected_value: the mean of the labels by their probabilities, if they are numbers or spell
            them, and else None. A label None is left out of it.
    """

    prediction: Any
    probs: dict[Any, float]
    label_mass: float
    expected_value: float | None


def results_of(labels: Sequence[Any], scores: Tensor) -> list[LabelResult]:
    """Names the columns of a `LabelStep`'s scores."""
    probs, expected = scores[:, :-1], [None] * len(scores)
    counted = [place for place, label in enumerate(labels) if label is not None]
    numbers = [_number(labels[place]) for place in counted]
    if numbers and all(map(math.isfinite, numbers)):
        weights = probs[:, counted].double()
        expected = (weights @ weights.new_tensor(numbers) / weights.sum(1)).tolist()
    results = []
    for (*row, mass), best, mean in zip(scores.tolist(), probs.argmax(1), expected, strict=True):
        by_label = dict.fromkeys(labels, 0.0)
        for label, p in zip(labels, row, strict=True):
            by_label[label] += p  # JSON tells 1 from true, and a dict does not
        results.append(
            LabelResult(None if math.isnan(mass) else labels[best], by_label, mass, mean)
        )
    return results


def _number(label: Any) -> float:
    """Reads a label as a number; NaN if it is none."""
    value = getattr(label, "value", label)  # of an enum
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan
