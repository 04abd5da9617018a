"""The figures for several methods, side by side."""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

import numpy as np

from semkernel import metrics
from semkernel._utils.arrays import Floats
from semkernel.evaluation.breakdown import Breakdown
from semkernel.evaluation.methods import Candidates
from semkernel.metrics import Interval

AMBIGUOUS = (0.3, 0.7)
TITLES = {
    "brier": "Brier",
    "nll": "NLL",
    "ece": "ECE",
    "noise_floor": "ECE's noise floor",
    "ece_equal_mass": "ECE, equal mass",
    "classwise_ece": "Class-wise ECE",
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "rater_distance": "Distance to raters",
}


class Raters:
    """Human raters' shares, beside each method's probability of the same classes.

    Those classes are the ones that are the answer where the share is high.
    """

    def __init__(self, shares: Floats, scored: Candidates, labels: Sequence[str]) -> None:
        self.rows = np.flatnonzero(~np.isnan(shares))
        self.shares, y = shares[self.rows], scored.y[self.rows]
        means = {label: self.shares[y == label].mean() for label in np.unique(y)}
        middle = (min(means.values(), default=0) + max(means.values(), default=0)) / 2
        classes = [label for label, mean in means.items() if mean > middle]
        self.name = " or ".join(labels[label] for label in classes)
        self.probs = {
            m: p[self.rows][:, classes].sum(1).clip(max=1) for m, p in scored.probs.items()
        }
        self.ambiguous = (self.shares >= AMBIGUOUS[0]) & (self.shares <= AMBIGUOUS[1])


class Comparison:
    """Measures several methods on the same rows, with intervals."""

    def __init__(
        self,
        title: str,
        labels: Sequence[str],
        scored: Candidates,
        texts: Sequence[str] | None = None,
        shares: Sequence[float] | None = None,
        *,
        places: Sequence[int] | None = None,
        bins: int = 15,
        resamples: int = 200,
    ) -> None:
        """Measures each method. `texts`, `shares` and `places` cover the unscored rows too."""
        self.title, self.labels, self.bins = title, list(labels), bins
        self.probs, self.y, self._groups = scored.probs, scored.y, scored.groups
        self.texts = None if texts is None else [texts[row] for row in scored.rows]
        raters = shares and Raters(np.asarray(shares)[scored.rows], scored, labels)
        self.raters = raters if raters and raters.name else None
        self.figures = {method: self._measure(method, resamples) for method in self.probs}
        rows = scored.rows if places is None else np.asarray(places)[scored.rows]
        self.breakdowns = {
            method: Breakdown(probs, self.y, self.labels, rows, self.texts)
            for method, probs in self.probs.items()
        }
        self.grid = [
            {
                "k": k,
                "tau": tau,
                "brier": metrics.brier(probs, self.y),
                "ece": metrics.ece(probs, self.y, bins=bins),
            }
            for (k, tau), probs in scored.grid.items()
        ]

    @property
    def caption(self) -> str:
        raters = f" Raters' shares are taken to be of {self.raters.name}." if self.raters else ""
        return (
            f"{len(self.y):,} rows, {len(self.labels)} labels, {self.bins} bins; 95% bootstrap "
            "intervals. The noise floor is the ECE that perfectly calibrated probabilities would "
            f"show. 'calibrated' is fitted on four fifths and scored on the rest, in turn.{raters}"
        )

    def table(self) -> list[list[str]]:
        return [
            [title, *(_formatted(figures[key]) for figures in self.figures.values())]
            for key, title in TITLES.items()
            if key in self.figures["calibrated"]
        ]

    def to_dict(self) -> dict[str, Any]:
        def plain(interval: Interval) -> dict[str, float]:
            return {k: v for k, v in interval._asdict().items() if not math.isnan(v)}

        methods = {m: {k: plain(v) for k, v in each.items()} for m, each in self.figures.items()}
        about = {"title": self.title, "rows": len(self.y), "labels": self.labels, "bins": self.bins}
        breakdowns = {method: each.to_dict() for method, each in self.breakdowns.items()}
        return about | {"methods": methods, "grid": self.grid, "breakdowns": breakdowns}

    def _measure(self, method: str, resamples: int) -> dict[str, Interval]:
        probs = self.probs[method]
        interval = functools.partial(metrics.bootstrap, resamples=resamples)
        measures: dict[str, Callable[..., float]] = {
            "brier": metrics.brier,
            "nll": metrics.nll,
            "ece": functools.partial(metrics.ece, bins=self.bins),
            "ece_equal_mass": functools.partial(metrics.ece, bins=self.bins, strategy="mass"),
            "classwise_ece": functools.partial(metrics.classwise_ece, bins=self.bins),
            "accuracy": metrics.accuracy,
            "macro_f1": metrics.macro_f1,
            "auroc": metrics.auroc,
        }
        found = {
            name: interval(measure, probs, self.y, groups=self._groups)
            for name, measure in measures.items()
        }
        found["noise_floor"] = Interval(
            metrics.noise_floor(probs, bins=self.bins), math.nan, math.nan
        )
        if self.raters:
            groups = self._groups and [self._groups[row] for row in self.raters.rows]
            pair = self.raters.probs[method], self.raters.shares
            found["rater_distance"] = interval(metrics.rater_distance, *pair, groups=groups)
        return found


def _formatted(interval: Interval) -> str:
    value, low, high = interval
    if math.isnan(low):
        return f"{value:.3f}"
    # The ends have a digit less, so they are rounded outwards to hold the value.
    start = Decimal(f"{low:.3f}").quantize(Decimal("0.01"), ROUND_FLOOR)
    end = Decimal(f"{high:.3f}").quantize(Decimal("0.01"), ROUND_CEILING)
    return f"{value:.3f} ({start}–{end})"
