"""Where one method goes wrong: by class, by row, and by confidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from semkernel._utils.arrays import Floats, Ints

THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_MISTAKES = 20

Record = dict[str, Any]  # a row of the report, and an object in the JSON; None is undefined


class Breakdown:
    """One method's confusions, figures for each class, worst mistakes and thresholds."""

    def __init__(
        self,
        probs: Floats,
        y: Ints,
        labels: Sequence[str],
        places: Ints,
        texts: Sequence[str] | None,
    ) -> None:
        """Counts the confusions. `places` are the rows' in their file, from 0."""
        self.labels, self._probs, self._y = labels, probs, y
        self._places, self._texts = places, texts
        self._predicted, self._confidence = probs.argmax(1), probs.max(1)
        self._is_wrong = self._predicted != y
        self.confusion = np.zeros((len(labels), len(labels)), dtype=int)  # [answer, prediction]
        np.add.at(self.confusion, (y, self._predicted), 1)

    def classes(self) -> list[Record]:
        """Lists each class's precision, recall and F1, and what it is most mistaken for."""
        hits, support, predicted = self.confusion.diagonal(), *map(self.confusion.sum, (1, 0))
        confidence = np.bincount(self._predicted, self._confidence, len(self.labels))
        misses = self.confusion - np.diag(hits)
        return [
            {
                "label": label,
                "precision": _ratio(hits[i], predicted[i]),
                "recall": _ratio(hits[i], support[i]),
                "f1": _ratio(2 * hits[i], predicted[i] + support[i]),
                "support": int(support[i]),
                "predicted": int(predicted[i]),
                "confidence": _ratio(confidence[i], predicted[i]),
                "mistaken_for": self.labels[misses[i].argmax()] if misses[i].any() else None,
            }
            for i, label in enumerate(self.labels)
        ]

    def mistakes(self) -> list[Record]:
        """Lists the worst mistakes, the most confident first."""
        wrong = np.flatnonzero(self._is_wrong)
        worst = wrong[np.argsort(-self._confidence[wrong], kind="stable")][:_MOST_MISTAKES]
        return [
            {
                "row": int(self._places[row]) + 1,
                "text": None if self._texts is None else self._texts[row],
                "answer": self.labels[self._y[row]],
                "prediction": self.labels[self._predicted[row]],
                "confidence": float(self._confidence[row]),
                "answer_probability": float(self._probs[row, self._y[row]]),
            }
            for row in worst
        ]

    def thresholds(self) -> list[Record]:
        """What each `min_confidence` would keep. Up to 1 / L, every one keeps all."""
        kept = {
            threshold: self._is_wrong[self._confidence >= threshold]
            for threshold in THRESHOLDS
            if not 0 < threshold <= 1 / len(self.labels)
        }
        return [
            {
                "threshold": threshold,
                "rows": len(is_wrong),
                "coverage": len(is_wrong) / len(self._y),
                "error": _share(int(is_wrong.sum()), len(is_wrong)),
            }
            for threshold, is_wrong in kept.items()
        ]

    def to_dict(self) -> dict[str, Any]:
        confusion = {  # without its zeros, of which 1,000 labels have a million
            answer: {self.labels[i]: int(counts[i]) for i in np.flatnonzero(counts).tolist()}
            for answer, counts in zip(self.labels, self.confusion, strict=True)
        }
        return {
            "confusion": confusion,
            "classes": self.classes(),
            "mistakes": self.mistakes(),
            "thresholds": self.thresholds(),
        }


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _share(count: int, total: int) -> Record | None:
    """Gives a share with its Clopper-Pearson interval.

    A bootstrap would be certain of 0 errors in 5 rows.
    """
    if not total:
        return None
    low, high = stats.binomtest(count, total).proportion_ci()
    return {"value": count / total, "low": float(low), "high": float(high)}
