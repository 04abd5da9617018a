"""A classifier's results for some texts, and the columns that they add to a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from semkernel._utils.arrays import Floats

MULTI_LABEL_SEPARATOR = "|"


class Note(StrEnum):
    """Why a row has no prediction, or one to treat with care."""

    EMPTY = "empty text"
    NO_VOTES = "no votes"
    ABSTAINED = "abstained"
    TRUNCATED = "truncated"


@dataclass
class Predictions:
    labels: list[str]
    probs: Floats
    """`[N, L]`; NaN where the text is empty or no token voted."""
    label_mass: Floats
    """`[N]`, the probability that the model put on the labels' own spellings."""
    empty: Any
    truncated: Any
    multi_label: bool = False
    min_confidence: float = 0.0

    @property
    def confidence(self) -> Floats:
        """The top probability; with `multi_label`, that of the least certain yes or no."""
        if self.multi_label:
            return np.maximum(self.probs, 1 - self.probs).min(1)
        return self.probs.max(1)

    @property
    def prediction(self) -> Any:
        """A label for each row, or with `multi_label` a list of them; None if there is none."""
        names, result = np.array(self.labels, dtype=object), np.full(len(self.probs), None)
        for row in np.flatnonzero(self.confidence >= self.min_confidence):
            probs = self.probs[row]
            result[row] = list(names[probs > 0.5]) if self.multi_label else names[probs.argmax()]
        return result

    @property
    def notes(self) -> list[list[Note]]:
        confidence = self.confidence
        no_votes, abstained = np.isnan(confidence) & ~self.empty, confidence < self.min_confidence
        flags = zip(self.empty, no_votes, abstained, self.truncated, strict=True)
        return [[note for note, on in zip(Note, row, strict=True) if on] for row in flags]

    def records(self) -> list[list[Any]]:
        """For each row, the values of `result_columns`. None stands for a missing one."""
        numbers = np.column_stack([self.confidence, self.label_mass, self.probs]).tolist()
        return [
            [
                MULTI_LABEL_SEPARATOR.join(label) if isinstance(label, list) else label,
                *(None if math.isnan(x) else float(f"{x:.6g}") for x in values),
                ", ".join(notes) or None,
            ]
            for label, values, notes in zip(self.prediction, numbers, self.notes, strict=True)
        ]


def result_columns(labels: Sequence[str], taken: Sequence[str]) -> dict[str, type]:
    """Names and types. If a name is `taken` in any case, they all get a prefix."""
    numbers = ["confidence", "label_mass", *(f"p_{label}" for label in labels)]
    columns = {"prediction": str, **dict.fromkeys(numbers, float), "prediction_note": str}
    folded = {name.strip().casefold() for name in taken}
    while any(name.casefold() in folded for name in columns):
        columns = {f"sk_{name}": kind for name, kind in columns.items()}
    return columns
