"""Noticing answers that belong to other texts, or to other labels.

A fit would learn such answers without a murmur: it inverts the model, or flattens it. A model that
is merely weak or biased must pass, so each check asks for a pattern that chance seldom gives.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import logit
from scipy.stats import mannwhitneyu

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration.scaling import centred_logs
from semkernel.errors import InputError, SemkernelWarning

_CLEAR = 3.5  # standard errors above chance
_FIRM, _FEWEST_SWAPPED = 0.65, 6
_SAME_MIX = 0.2  # in total variation; a shuffle leaves the classes' shares as the model sees them
_CONTRARY_AUROC, _CHANCE = 0.2, 0.002
# Of the variance that a model's probabilities would have, were each row certain.
_SURE, _FAIRLY_SURE = 0.7, 0.4
_OVERRIDE = "If the answers are right as they are, fit with check=False (--no-check)"


class Alternative(NamedTuple):
    """What some rows' answers would be, had a likely mistake not been made."""

    cause: str
    rows: Ints
    marks: Floats


def check(probs: Floats, y: Ints, rows: Ints, names: Sequence[str]) -> None:
    """Refuses answers that the model contradicts, or that fit it far better once they are moved.

    `probs` and `y` are for all the rows in their order. Only `rows` are compared.
    """
    marks = _marks(y, len(names))
    scores = centred_logs(probs) if y.ndim == 1 else logit(probs.clip(1e-8, 1 - 1e-8))

    def refuse_if_better(alternatives: Iterator[Alternative]) -> None:
        for cause, own, moved in alternatives:
            if _z(scores[own], moved) > max(_CLEAR, 2 * _z(scores[own], marks[own])):
                raise InputError(f"the answers fit their texts far better {cause}. {_OVERRIDE}")

    # Other labels first: with alternating answers, a shift looks just like them.
    refuse_if_better(_with_other_labels(scores, marks, rows, names))
    if pair := _swapped_pair(probs[rows], y[rows], names) or _contrary_pair(
        scores[rows], y[rows], names
    ):
        raise InputError(
            f"the model says the opposite of the answers about {pair}. They may be numbered or "
            f"mapped the wrong way round; give them as the labels' names. {_OVERRIDE}"
        )
    refuse_if_better(_with_other_texts(marks, rows))


def check_related(probs: Floats, held_out: Floats, y: Ints) -> None:
    """Refuses answers that neither a model which is sure, nor a fit, can predict at all.

    If the model is only fairly sure it may just be weak, so that gets a warning.
    """
    marks, mean = _marks(y, probs.shape[1]), probs.mean(0)
    sureness = probs.var(0).sum() / max((mean * (1 - mean)).sum(), 1e-12)
    # Were the model right in half of what it claims, this is about what it would show.
    expected, found = _z(probs, probs) / 2, _z(probs, marks)
    is_unrelated = found < min(2, expected - 1) and _z(held_out, marks) < 2
    if is_unrelated and sureness > _FAIRLY_SURE and abs(mean - marks.mean(0)).sum() / 2 < _SAME_MIX:
        message = (
            "the answers agree with the model no more than by chance, though it is sure of itself. "
            "Texts or answers may have been shuffled or sorted apart"
        )
        if sureness > _SURE:
            raise InputError(f"{message}. {_OVERRIDE}")
        warnings.warn(message, SemkernelWarning, stacklevel=4)


def _with_other_labels(
    scores: Floats, marks: Floats, rows: Ints, names: Sequence[str]
) -> Iterator[Alternative]:
    """Yields the answers as they would be, had the labels been numbered in another order."""
    yield Alternative(
        "if they count along the sorted labels, as scikit-learn's encoders do; give them as the "
        "labels' names",
        rows,
        marks[rows][:, np.argsort(np.argsort(names))],
    )
    # The best match is found on half of the rows, and has to show on the others.
    finding, testing = np.array_split(np.random.default_rng(0).permutation(rows), 2)
    together = (scores[finding] - scores[finding].mean(0)).T @ marks[finding]
    match = linear_sum_assignment(together, maximize=True)[1]
    moved = [f"{names[old]!r} is {names[new]!r}" for new, old in enumerate(match) if old != new]
    cause = f"if {', '.join(moved[:3])}{', …' * (len(moved) > 3)}; they may be numbered otherwise"
    yield Alternative(cause, testing, marks[testing][:, match])


def _with_other_texts(marks: Floats, rows: Ints) -> Iterator[Alternative]:
    """Yields the answers as they would be, had the rows been reversed or shifted."""
    moves = {"in the reverse order": len(marks) - 1 - rows}
    for n in (1, -1, 2, -2):
        place = f"{abs(n)} row{'s' * (abs(n) > 1)} {'after' if n > 0 else 'before'} it"
        moves[f"if each text takes the answer {place}; a row may be missing"] = rows + n
    for cause, others in moves.items():
        for start in (0, len(marks) // 2):  # a row that is dropped moves only those after it
            usable = np.isin(others, rows) & (rows >= start)
            yield Alternative(cause, rows[usable], marks[others[usable]])


def _swapped_pair(probs: Floats, y: Ints, names: Sequence[str]) -> str | None:
    """Finds two classes that the model firmly takes for each other, on however few rows."""
    for c, d in combinations(np.unique(y), 2) if y.ndim == 1 else ():
        is_firm = min(probs[y == c, d].mean(), probs[y == d, c].mean()) > _FIRM
        if is_firm and np.isin(y, (c, d)).sum() >= _FEWEST_SWAPPED:
            return f"{names[c]!r} and {names[d]!r}"
    return None


def _contrary_pair(scores: Floats, y: Ints, names: Sequence[str]) -> str | None:
    """Finds two classes, or one label's no and yes, that the model ranks the wrong way round."""
    tests: dict[str, Any] = {}
    if y.ndim == 2:
        for name, score, fits in zip(names, scores.T, y.T, strict=True):
            tests[repr(name)] = score[fits == 1], score[fits == 0]
    else:
        rows = {c: scores[y == c] for c in np.unique(y) if (y == c).sum() > 1}
        for c, d in combinations(rows, 2):
            margins = [rows[each][:, c] - rows[each][:, d] for each in (c, d)]
            tests[f"{names[c]!r} and {names[d]!r}"] = margins
    for pair, (high, low) in tests.items():
        if len(high) and len(low) and high.mean() < low.mean():
            wins, p = mannwhitneyu(high, low, alternative="less")
            p = 1 / math.comb(len(high) + len(low), len(low)) if wins == 0 else p
            if wins <= _CONTRARY_AUROC * len(high) * len(low) and p < 2 * _CHANCE / len(tests):
                return pair
    return None


def _z(scores: Floats, marks: Floats) -> float:
    """Measures how far the two go together, in standard errors under a shuffle of the rows."""
    if len(scores) < 2:
        return 0.0
    scores, marks = scores - scores.mean(0), marks - marks.mean(0)
    variance = ((scores.T @ scores) * (marks.T @ marks)).sum() / (len(scores) - 1)
    return float((scores * marks).sum() / math.sqrt(variance)) if variance > 1e-12 else 0.0


def _marks(y: Ints, n_labels: int) -> Floats:
    """Gives the answers as zeros and ones `[N, L]`."""
    return np.eye(n_labels)[y] if y.ndim == 1 else y.astype(float)
