"""A classifier's results for some texts, and the columns that they add to a table."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np

from semkernel._utils import extras, notebook
from semkernel._utils.arrays import Floats
from semkernel.engine import legibility
from semkernel.errors import InputError, SemkernelWarning
from semkernel.scoring.label_mass import LOW_LABEL_MASS
from semkernel.scoring.labels import name_of, plain

MULTI_LABEL_SEPARATOR = "|"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_ROWS_AT_EACH_END = 10  # of a notebook's table
_MOST_LABEL_COLUMNS = 10  # with more, a row shows only its likeliest labels
_LIKELIEST_SHOWN = 3


class Note(StrEnum):
    """Why a row has no prediction, or one to treat with care."""

    EMPTY = "empty text"
    ILLEGIBLE = "unknown script"
    FAILED = "server error"
    NO_VOTES = "no votes"
    ABSTAINED = "abstained"
    TRUNCATED = "truncated"
    PARTLY_ILLEGIBLE = "unknown characters"
    LOW_LABEL_MASS = "low label mass"


@dataclass
class Predictions:
    """What `Classifier.classify` returns for N texts. Its length is N; a notebook shows a table.

    Attributes:
        labels: the L labels, as they were given.
        probs: `[N, L]`; NaN where a row has no result, for which `notes` gives the reason.
        label_mass: `[N]`, the probability that the model put on the labels' own spellings;
            with several prompts, the largest.
        empty: `[N]`, whether the text was empty.
        truncated: `[N]`, whether it was cut to fit the model.
        multi_label: whether each label was asked about on its own.
        min_confidence: below this there is no prediction.
        failed: `[N]`, whether a server gave no usable answer for the text.
        index: the index of the texts, if pandas held them.
        lost: `[N]`, the share of the text that the model has no tokens for.
        n_tokens: `[N]`, the tokens of all its prompts, including those that they share.

    Examples:
        >>> import numpy as np, semkernel as sk
        >>> probs, mass, no = np.array([[0.9, 0.1], [0.4, 0.6]]), np.ones(2), np.zeros(2, bool)
        >>> result = sk.Predictions([1, 5], probs, mass, no, no, min_confidence=0.7)
        >>> result.to_frame()
          prediction  confidence  label_mass  p_1  p_5 prediction_note
        0          1         0.9         1.0  0.9  0.1            None
        1       None         0.6         1.0  0.4  0.6       abstained
        >>> result.expected_value
        array([1.4, 3.4])
    """

    labels: list[Any]
    probs: Floats
    label_mass: Floats
    empty: Any
    truncated: Any
    multi_label: bool = False
    min_confidence: float = 0.0
    failed: Any = False
    index: Any = None
    lost: Any = 0.0
    n_tokens: Any = 0

    def __post_init__(self) -> None:
        self.failed = np.broadcast_to(self.failed, len(self))
        self.lost = np.broadcast_to(self.lost, len(self))
        self.n_tokens = np.broadcast_to(self.n_tokens, len(self))

    def __len__(self) -> int:
        return len(self.probs)

    @property
    def confidence(self) -> Floats:
        """`[N]`, the top probability; with `multi_label`, that of the least certain yes or no."""
        return confidence_of(self.probs, self.multi_label)

    @property
    def prediction(self) -> Any:
        """`[N]`, a label, or with `multi_label` a list of them; None where there is none."""
        names, result = np.array(self.labels, dtype=object), np.full(len(self.probs), None)
        for row in np.flatnonzero(self.confidence >= self.min_confidence):
            probs = self.probs[row]
            result[row] = list(names[probs > 0.5]) if self.multi_label else names[probs.argmax()]
        return result

    @property
    def expected_value(self) -> Floats:
        """`[N]`, the labels' mean under each row's probabilities; NaN where those are.

        The labels must be numbers, booleans, enums of numbers, or strings that spell numbers.

        Raises:
            ValueError: a label is no number, or the classifier is `multi_label`.
        """
        if self.multi_label:
            raise InputError("expected_value needs one label for each text, not multi_label")
        return (self.probs * [_as_number(label) for label in self.labels]).sum(1)

    @property
    def notes(self) -> list[list[Note]]:
        """For each row, what to know before trusting it.

        A row without probabilities has "empty text", "unknown script" (the model has no tokens
        for most of it), "server error" or "no votes". The others are "abstained", "truncated",
        "unknown characters" (over a tenth of it) and "low label mass" (under 0.1%).
        """
        confidence, is_illegible = self.confidence, self.lost > legibility.ILLEGIBLE
        no_votes = np.isnan(confidence) & ~(
            self.empty | is_illegible | self.failed | self.truncated
        )
        flags = {
            Note.EMPTY: self.empty,
            Note.ILLEGIBLE: is_illegible,
            Note.FAILED: self.failed,
            Note.NO_VOTES: no_votes,
            Note.ABSTAINED: confidence < self.min_confidence,
            Note.TRUNCATED: self.truncated,
            Note.PARTLY_ILLEGIBLE: (self.lost > legibility.NOTEWORTHY) & ~is_illegible,
            Note.LOW_LABEL_MASS: (self.label_mass < LOW_LABEL_MASS) & ~no_votes,
        }
        return [list(compress(flags, row)) for row in zip(*flags.values(), strict=True)]

    def ranked(self) -> list[dict[Any, float]]:
        """The probabilities under their labels.

        Returns:
            For each row a dict, from the likeliest label down. It is empty if the row has none.
        """
        orders = np.argsort(-self.probs, kind="stable").tolist()
        return [
            {self.labels[at]: probs[at] for at in order if not math.isnan(probs[at])}
            for probs, order in zip(self.probs.tolist(), orders, strict=True)
        ]

    def records(self) -> list[list[Any]]:
        """The cells that the command line adds to each row.

        Returns:
            For each row: the prediction, the confidence, the label mass, L probabilities and the
            notes. Numbers have six digits, and None stands for a missing value.
        """
        numbers = np.column_stack([self.confidence, self.label_mass, self.probs]).tolist()
        return [
            [
                _joined(label) if isinstance(label, list) else name_of(label),
                *map(as_cell, values),
                ", ".join(notes) or None,
            ]
            for label, values, notes in zip(self.prediction, numbers, self.notes, strict=True)
        ]

    def to_frame(self) -> Any:
        """The columns that the command line adds, at full precision. It needs pandas.

        Returns:
            A DataFrame on `index`, of `prediction` (the labels as they were given), `confidence`,
            `label_mass`, a `p_<label>` for each label, and `prediction_note`.

        Raises:
            ImportError: pandas is not installed.
        """
        extras.require("pandas", "to_frame")
        import pandas as pd

        # As objects, or one missing prediction would turn integers into floats.
        prediction = pd.Series(self.prediction, dtype=object)
        notes = pd.Series([", ".join(each) or None for each in self.notes], dtype=object)
        columns = [prediction, self.confidence, self.label_mass, *self.probs.T, notes]
        frame = pd.DataFrame(dict(zip(result_columns(self.labels), columns, strict=True)))
        return frame if self.index is None else frame.set_axis(self.index)

    def _repr_html_(self) -> str:
        n, end = len(self), _ROWS_AT_EACH_END
        rows = [*range(min(end, n)), *range(max(end, n - end), n)]
        shown, names = self._only(rows), [str(name_of(label)) for label in self.labels]
        is_wide = len(names) > _MOST_LABEL_COLUMNS
        places = [f"top {place + 1}" for place in range(_LIKELIEST_SHOWN)]
        header = ["", "prediction", "confidence", "label mass", *(places if is_wide else names), ""]
        cells = [
            [
                str(row if self.index is None else self.index[row]),
                *record[:3],
                *(_likeliest(names, probs) if is_wide else map(notebook.Bar, probs.tolist())),
                record[-1],
            ]
            for row, record, probs in zip(rows, shown.records(), shown.probs, strict=True)
        ]
        if n > len(rows):
            cells.insert(end, [notebook.GAP] * len(header))
        size = notebook.paragraph(f"{n:,} rows × {len(names):,} labels")
        return notebook.page(notebook.table(header, cells), size)

    def _only(self, rows: list[int]) -> "Predictions":
        flags = ("label_mass", "empty", "truncated", "failed", "lost", "n_tokens")
        cut: Any = {name: getattr(self, name)[rows] for name in flags}
        return replace(self, probs=self.probs[rows], index=None, **cut)


def confidence_of(probs: Floats, multi_label: bool) -> Floats:
    """Gives each row's top probability, or with `multi_label` that of its least sure answer."""
    return np.maximum(probs, 1 - probs).min(1) if multi_label else probs.max(1)


def as_cell(number: float) -> float | None:
    """Rounds a number to six digits for a table. NaN becomes None."""
    return None if math.isnan(number) else float(f"{number:.6g}")


def warn_of_notes(
    notes: Sequence[Iterable[Note]], stacklevel: int, unscored: str = "are NaN"
) -> None:
    """Warns of the rows that were cut or not scored, for a caller who gets no notes.

    `unscored` ends the sentence that says what becomes of rows without a score.
    """
    advice = {
        Note.TRUNCATED: "were cut to fit the model's context",
        Note.ILLEGIBLE: f"are mostly characters that the model lacks, and {unscored} "
        f"({legibility.HINT})",
        Note.FAILED: f"got no answer from the server, and {unscored}",
        Note.NO_VOTES: f"got no vote for any label, and {unscored}",
    }
    counts = Counter(note for each in notes for note in each)
    for note, meaning in advice.items():
        if count := counts[note]:
            message = f"{count} of {len(notes)} texts {meaning}; `classify` tells which"
            warnings.warn(message, SemkernelWarning, stacklevel=stacklevel + 1)


def _as_number(label: Any) -> float:
    value: Any = plain(getattr(label, "value", label))
    is_spelled = isinstance(value, str) and _NUMBER.fullmatch(value.strip())
    if not (is_spelled or isinstance(value, Number)) or not math.isfinite(float(value)):
        raise InputError(
            f"expected_value needs labels that are numbers, got {label!r}; "
            "map numbers to their words, as in {1: 'bad', 2: 'good'}"
        )
    return float(value)


def _likeliest(names: list[str], probs: Floats) -> list[str]:
    top = np.argsort(-probs, kind="stable")[:_LIKELIEST_SHOWN]
    return ["" if np.isnan(probs[i]) else f"{probs[i]:.3f} {names[i]}" for i in top]


def _joined(labels: list[Any]) -> str:
    return MULTI_LABEL_SEPARATOR.join(name_of(label) or "" for label in labels)


def result_columns(labels: Sequence[Any], taken: Sequence[str] = ()) -> dict[str, type]:
    """Names the cells of `Predictions.records`, with their types."""
    numbers = ["confidence", "label_mass", *(f"p_{name_of(label)}" for label in labels)]
    columns = {"prediction": str, **dict.fromkeys(numbers, float), "prediction_note": str}
    return apart_from(taken, columns)


def apart_from(taken: Sequence[str], columns: dict[str, type]) -> dict[str, type]:
    """Gives all columns a prefix, if one of their names is `taken` in any case."""
    folded = {name.strip().casefold() for name in taken}
    while any(name.casefold() in folded for name in columns):
        columns = {f"sk_{name}": kind for name, kind in columns.items()}
    return columns
