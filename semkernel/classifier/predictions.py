"""A classifier's results for some texts, and the columns that they add to a table."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from semkernel._utils.arrays import Floats
from semkernel.errors import SemkernelWarning
from semkernel.scoring.label_mass import LOW_LABEL_MASS, warn_of_low_mass
from semkernel.scoring.labels import name_of

MULTI_LABEL_SEPARATOR = "|"


class Note(StrEnum):
    """Why a row has no prediction, or one to treat with care."""

    EMPTY = "empty text"
    FAILED = "server error"
    NO_VOTES = "no votes"
    ABSTAINED = "abstained"
    TRUNCATED = "truncated"
    LOW_LABEL_MASS = "low label mass"


@dataclass
class Predictions:
    """What `Classifier.classify` returns for N texts.

    Attributes:
        labels: the L labels, as they were given.
        probs: `[N, L]`; NaN where the text is empty or no token voted.
        label_mass: `[N]`, the probability that the model put on the labels' own spellings;
            with several prompts, the largest.
        empty: `[N]`, whether the text was empty.
        truncated: `[N]`, whether it was cut to fit the model.
        multi_label: whether each label was asked about on its own.
        min_confidence: below this there is no prediction.
        failed: `[N]`, whether a server gave no usable answer for the text.

    Example:
        >>> import semkernel as sk
        >>> clf = sk.Classifier("google/flan-t5-small", ["positive", "negative"])
        >>> result = clf.classify(["A wonderful film."])
        >>> result.probs.shape, result.truncated.tolist()
        ((1, 2), [False])
    """

    labels: list[Any]
    probs: Floats
    label_mass: Floats
    empty: Any
    truncated: Any
    multi_label: bool = False
    min_confidence: float = 0.0
    failed: Any = False

    @property
    def confidence(self) -> Floats:
        """`[N]`, the top probability; with `multi_label`, that of the least certain yes or no.

        Example:
            >>> import numpy as np, semkernel as sk
            >>> probs, mass, no = np.array([[0.9, 0.1], [0.4, 0.6]]), np.ones(2), np.zeros(2, bool)
            >>> result = sk.Predictions(["joy", "fear"], probs, mass, no, no, min_confidence=0.7)
            >>> result.confidence
            array([0.9, 0.6])
        """
        if self.multi_label:
            return np.maximum(self.probs, 1 - self.probs).min(1)
        return self.probs.max(1)

    @property
    def prediction(self) -> Any:
        """`[N]`, a label, or with `multi_label` a list of them; None where there is none.

        Example:
            >>> import numpy as np, semkernel as sk
            >>> probs, mass, no = np.array([[0.9, 0.1], [0.4, 0.6]]), np.ones(2), np.zeros(2, bool)
            >>> result = sk.Predictions(["joy", "fear"], probs, mass, no, no, min_confidence=0.7)
            >>> result.prediction.tolist()
            ['joy', None]
        """
        names, result = np.array(self.labels, dtype=object), np.full(len(self.probs), None)
        for row in np.flatnonzero(self.confidence >= self.min_confidence):
            probs = self.probs[row]
            result[row] = list(names[probs > 0.5]) if self.multi_label else names[probs.argmax()]
        return result

    @property
    def notes(self) -> list[list[Note]]:
        """For each row, what to know before trusting it.

        Any of "empty text", "server error", "no votes", "abstained", "truncated" and
        "low label mass" (under 0.1%).

        Example:
            >>> import numpy as np, semkernel as sk
            >>> probs, mass, no = np.array([[0.9, 0.1], [0.4, 0.6]]), np.ones(2), np.zeros(2, bool)
            >>> result = sk.Predictions(["joy", "fear"], probs, mass, no, no, min_confidence=0.7)
            >>> result.notes == [[], ["abstained"]]
            True
        """
        confidence, failed = self.confidence, np.broadcast_to(self.failed, len(self.probs))
        no_votes = np.isnan(confidence) & ~self.empty & ~failed
        abstained = confidence < self.min_confidence
        low_mass = (self.label_mass < LOW_LABEL_MASS) & ~no_votes
        flags = zip(self.empty, failed, no_votes, abstained, self.truncated, low_mass, strict=True)
        return [[note for note, on in zip(Note, row, strict=True) if on] for row in flags]

    def records(self) -> list[list[Any]]:
        """The cells that the command line adds to each row.

        Returns:
            For each row: the prediction, the confidence, the label mass, L probabilities and the
            notes. Numbers have six digits, and None stands for a missing value.

        Example:
            >>> import numpy as np, semkernel as sk
            >>> probs, mass, no = np.array([[0.9, 0.1], [0.4, 0.6]]), np.ones(2), np.zeros(2, bool)
            >>> result = sk.Predictions(["joy", "fear"], probs, mass, no, no, min_confidence=0.7)
            >>> result.records()[1]
            [None, 0.6, 1.0, 0.4, 0.6, 'abstained']
        """
        numbers = np.column_stack([self.confidence, self.label_mass, self.probs]).tolist()
        return [
            [
                _joined(label) if isinstance(label, list) else name_of(label),
                *(None if math.isnan(x) else float(f"{x:.6g}") for x in values),
                ", ".join(notes) or None,
            ]
            for label, values, notes in zip(self.prediction, numbers, self.notes, strict=True)
        ]


def with_warnings(result: Predictions) -> Predictions:
    """For callers who get no notes."""
    warn_of_low_mass(result.label_mass.tolist(), stacklevel=4)
    advice = {
        Note.TRUNCATED: "were cut to fit the model's context",
        Note.FAILED: "got no answer from the server, and are NaN",
        Note.NO_VOTES: "got no vote for any label, and are NaN",
    }
    counts = Counter(note for notes in result.notes for note in notes)
    for note, meaning in advice.items():
        if count := counts[note]:
            message = f"{count} of {len(result.probs)} texts {meaning}; `classify` tells which"
            warnings.warn(message, SemkernelWarning, stacklevel=3)
    return result


def _joined(labels: list[Any]) -> str:
    return MULTI_LABEL_SEPARATOR.join(name_of(label) or "" for label in labels)


def result_columns(labels: Sequence[Any], taken: Sequence[str]) -> dict[str, type]:
    """Names and types. If a name is `taken` in any case, they all get a prefix."""
    numbers = ["confidence", "label_mass", *(f"p_{name_of(label)}" for label in labels)]
    columns = {"prediction": str, **dict.fromkeys(numbers, float), "prediction_note": str}
    folded = {name.strip().casefold() for name in taken}
    while any(name.casefold() in folded for name in columns):
        columns = {f"sk_{name}": kind for name, kind in columns.items()}
    return columns
