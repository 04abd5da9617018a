"""What `Classifier.fit` learns from the probabilities of some texts and their answers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from semkernel._utils import splits
from semkernel._utils.arrays import Floats, Ints
from semkernel._utils.progress import Progress, no_progress
from semkernel.calibration import error_bound, selection
from semkernel.calibration.error_bound import Sample
from semkernel.engine.correction import Correction
from semkernel.engine.predictions import confidence_of
from semkernel.errors import InputError

_ROWS_TO_REPORT_ON = 400  # past these, further folds would cost time and tell little


class Rows(NamedTuple):
    """What the model said of N texts, and their answers."""

    variants: Floats  # [R, N, L], under each recipe; the first is the unfitted one
    y: Ints  # [N], or [N, L] with several labels to a text
    groups: list[str]  # which copies of a text share
    hidden: Floats | None = None

    def take(self, rows: Ints) -> "Rows":
        hidden = None if self.hidden is None else self.hidden[rows]
        return Rows(self.variants[:, rows], self.y[rows], [self.groups[i] for i in rows], hidden)


class Fit(NamedTuple):
    """The recipe that a fit chose, and its correction."""

    variant: int
    correction: Correction

    def probs(self, rows: Rows) -> Floats:
        return self.correction.apply(rows.variants[self.variant], rows.y.ndim == 2, rows.hidden)


class HeldOut(NamedTuple):
    """Some rows, each with the probabilities of a fit that did not see it."""

    rows: Ints
    probs: Floats


def with_answers(rows: Rows, step: Progress = no_progress) -> Fit:
    """Chooses one of the variants, and its calibrators or a probe."""
    if rows.y.ndim == 1:
        choices = [selection.choose(*rows, step)]
    else:
        no_or_yes, n = np.stack([1 - rows.variants[:1], rows.variants[:1]], -1), rows.y.shape[1]
        choices = [
            selection.choose(no_or_yes[:, :, i], y, rows.groups, None, lambda s: step(s / n))
            for i, y in enumerate(rows.y.T)
        ]
    variants, chains, probes, trust = map(list, zip(*choices, strict=True))
    return Fit(variants[0], Correction(chains, probes[0], trust))


def held_out(rows: Rows, step: Progress = no_progress, enough: int = _ROWS_TO_REPORT_ON) -> HeldOut:
    """Repeats the whole fit without each fold in turn, until `enough` texts are scored."""
    classes = rows.y if rows.y.ndim == 1 else rows.y.argmax(1)
    n_folds = math.ceil(enough * splits.N_FOLDS / len(set(rows.groups)))
    folds = list(splits.folds(classes, rows.groups))[:n_folds]
    probs = [
        with_answers(rows.take(fit), lambda share: step(share / len(folds))).probs(rows.take(held))
        for fit, held in folds
    ]
    return HeldOut(np.concatenate([held for _, held in folds]), np.concatenate(probs))


def with_error_bound(
    rows: Rows, max_error: float, level: float, is_new: Any = True, step: Progress = no_progress
) -> tuple[Fit, HeldOut | None]:
    """Fits on half of the rows, and finds a threshold on the others.

    A refit would void the test, so only a bound that is out of reach gets a fit on all rows, and
    then has no rows held out. `is_new` tells which rows the model itself was not trained on.
    """
    is_new = np.broadcast_to(is_new, len(rows.y))
    halves = splits.halves(rows.y, rows.groups, is_new)
    fit = with_answers(rows.take(halves.fit), step)
    tested = [HeldOut(each, fit.probs(rows.take(each))) for each in (halves.held, halves.new)]
    samples = [grade(probs, rows.y[each]) for each, probs in tested]
    bound, held = error_bound.bound_on_each(samples, max_error, level), None
    if bound.min_confidence is None:
        fit = with_answers(rows.take(np.flatnonzero(is_new)))
    else:
        held = tested[1]
    if bound.answers_needed is not None:  # for both halves
        bound = replace(bound, answers_needed=error_bound.rounded_up(2 * bound.answers_needed))
    return fit._replace(correction=replace(fit.correction, error_bound=bound)), held


def grade(probs: Floats, y: Ints) -> Sample:
    """Gives each row's confidence, and whether its prediction is right."""
    is_right: Any = ((probs > 0.5) == y).all(1) if y.ndim == 2 else probs.argmax(1) == y
    return Sample(confidence_of(probs, y.ndim == 2), is_right.astype(np.int64))


def check_enough(texts: Sequence[str], advice: str = "200 is a good number") -> None:
    """Refuses too few different texts for a fit."""
    if (n := len({splits.group_of(text) for text in texts} - {""})) < selection.MIN_ROWS:
        raise InputError(
            f"fit needs at least {selection.MIN_ROWS} different texts that the model can score, "
            f"got {n}; {advice}"
        )
