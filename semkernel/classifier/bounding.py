"""`fit` with `max_error`: a correction from some answers, and a threshold from the rest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from semkernel._utils.arrays import Floats, Ints
from semkernel.calibration import error_bound, selection
from semkernel.calibration.error_bound import ErrorBound
from semkernel.classifier.fitting import Fit, check_enough, with_answers
from semkernel.engine.correction import Correction
from semkernel.engine.predictions import confidence_of

HELD_OUT_SHARE = 0.5


def with_error_bound(
    variants: Floats,
    y: Ints,
    texts: Sequence[str],
    hidden: Floats | None,
    max_error: float,
    confidence_level: float,
) -> tuple[Fit, ErrorBound]:
    """A refit would void the test, so only a bound that is out of reach gets a fit on all rows."""
    check_enough(len(set(texts)))
    rows, held = split(y, texts)
    seen, unseen = (None, None) if hidden is None else (hidden[rows], hidden[held])
    fit = with_answers(variants[:, rows], y[rows], [texts[row] for row in rows], seen)
    graded = grade(fit, variants[:, held], y[held], unseen)
    bound = error_bound.bound_error(*graded, max_error, confidence_level)
    if bound.min_confidence is not None:
        return fit, bound
    if bound.answers_needed is not None:
        # For both parts, and with copies as common as they are here.
        in_all = bound.answers_needed / HELD_OUT_SHARE * len(texts) / len(set(texts))
        bound = replace(bound, answers_needed=error_bound.rounded_up(in_all))
    return with_answers(variants, y, texts, hidden), bound


def split(y: Ints, texts: Sequence[str]) -> selection.Fold:
    """At random, by text, whatever the rows' order. Of a held-out text, one copy is drawn."""
    copies: dict[str, list[int]] = {}
    for row in sorted(range(len(texts)), key=lambda row: (texts[row], y[row].tolist())):
        copies.setdefault(texts[row], []).append(row)
    groups, rng = list(copies.values()), np.random.default_rng(0)
    shuffled = [groups[i] for i in rng.permutation(len(groups))]
    n_held = int(HELD_OUT_SHARE * len(groups))
    held = [rng.choice(group) for group in shuffled[:n_held]]
    return selection.Fold(np.concatenate(shuffled[n_held:]), np.array(held))


def grade(fit: Fit, variants: Floats, y: Ints, hidden: Floats | None) -> tuple[Floats, Any]:
    """Each row's confidence, and whether its prediction is right."""
    correction, multi_label = Correction(fit.chains, probe=fit.probe), y.ndim == 2
    probs = correction.apply(variants[fit.variant], multi_label, hidden)
    is_right = ((probs > 0.5) == y).all(1) if multi_label else probs.argmax(1) == y
    return confidence_of(probs, multi_label), is_right
