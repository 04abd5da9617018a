"""Each method's probabilities for the same rows. Nothing is scored on rows it was fitted on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from semkernel._utils import splits
from semkernel._utils.arrays import Floats, Ints, checked_probs
from semkernel._utils.progress import Progress, no_progress
from semkernel.calibration import selection
from semkernel.classifier.fitting import Rows, held_out
from semkernel.errors import InputError, SemkernelWarning

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier

GRID_K = (50, 100, 200, 500, 1000)
GRID_TAU = (0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95)
_DEFAULT_KS = 50, 200
_MOST_LABELS_TO_LIST = 30  # for the baselines, which take seconds a row with more


class Cell(NamedTuple):
    """A point of the grid of settings."""

    k: int
    tau: float


@dataclass
class Candidates:
    """Each method's probabilities for the rows that could be scored, with their answers."""

    rows: Ints  # which of the given rows these are
    y: Ints
    probs: dict[str, Floats]
    grid: dict[Cell, Floats] = field(default_factory=dict)
    groups: list[str] | None = None  # which copies of a text share


def check_size(texts: Sequence[str], y: Sequence[int]) -> None:
    if (n := len(set(map(splits.group_of, texts)))) < selection.MIN_ROWS or len(set(y)) < 2:
        raise InputError(
            f"evaluating needs at least {selection.MIN_ROWS} different rows and two classes, "
            f"got {n} and {len(set(y))}"
        )


def cross_fitted(rows: Rows, step: Progress = no_progress) -> Floats:
    """Gives every row's probabilities from a fit that did not see it, in the rows' order."""
    held = held_out(rows, step, enough=len(rows.y))
    return held.probs[held.rows.argsort()]


def from_probabilities(
    probs: Any, texts: Sequence[str], y: Sequence[int], numbers: Sequence[int]
) -> Candidates:
    """Takes ready-made probabilities, and adds their calibrated form.

    `numbers` are the rows' places in their file, for messages.
    """
    probs = np.asarray(probs, dtype=float)
    rows = np.flatnonzero(~np.isnan(probs).any(1))
    groups = [splits.group_of(texts[row]) for row in rows.tolist()]
    check_size(groups, [y[row] for row in rows.tolist()])
    sums = probs.sum(1)
    # Each rounded probability may be off by half a percent.
    if (wrong := np.flatnonzero(abs(sums - 1) > min(0.005 * probs.shape[1] + 0.01, 0.1))).size:
        raise InputError(
            f"row {numbers[wrong[0]] + 1}: the probabilities sum to {sums[wrong[0]]:g}"
        )
    given, answers = checked_probs((probs / sums[:, None])[rows]), np.asarray(y)[rows]
    calibrated = cross_fitted(Rows(given[None], answers, groups))
    return Candidates(rows, answers, {"given": given, "calibrated": calibrated}, groups=groups)


def from_classifier(
    classifier: "Classifier",
    texts: Sequence[str],
    y: Sequence[int],
    progress: Progress | None = None,
    step: Progress = no_progress,
    is_unseen: bool = False,
) -> Candidates:
    """Scores every method and the whole grid, from one pass of the model over each prompt.

    `is_unseen` is the user's word that the classifier was fitted on none of these texts.
    """
    from semkernel.classifier.fitted_texts import trained_on
    from semkernel.engine.predictions import warn_of_notes
    from semkernel.scoring.recipe import Recipe

    engine, definition = classifier.engine, classifier.definition
    seen, texts = definition.fitted_texts, definition.layout.texts(texts)
    is_seen = seen.among(texts) if seen else None
    if seen and is_seen is None and not is_unseen:
        seen = None
        message = (
            "'saved' is left out: the classifier was fitted by another user or on another machine, "
            "so its rows cannot be told here. If this file has none of them, set --unseen"
        )
        warnings.warn(message, SemkernelWarning, stacklevel=2)
    fresh = np.flatnonzero(np.logical_not(is_seen or [False] * len(texts)))
    fresh = np.setdiff1d(
        fresh, [*definition.examples_among(texts), *trained_on(engine.model_name, texts)]
    )
    if len(fresh) < selection.MIN_ROWS:
        raise InputError(
            "the classifier was fitted or trained on these rows, or is shown them; evaluate it on "
            "others"
        )
    candidates = classifier.candidate_recipes()
    k: Any = "auto" if definition.recipe.k in _DEFAULT_KS else definition.recipe.k
    named = {m: Recipe.resolve(m, k, definition.tau) for m in ("constrained", "semantic", "auto")}
    named |= {"auto": candidates[0]} if definition.method == "auto" else {}
    ks = [each for each in GRID_K if each <= engine.source.max_k] or [engine.source.max_k]
    grid = {
        Cell(each, tau): Recipe.resolve("semantic", each, tau) for each in ks for tau in GRID_TAU
    }
    if engine.classes:
        named, grid = {"model": candidates[0]}, {}
    elif classifier.question.shortlist and len(definition.labels.names) > _MOST_LABELS_TO_LIST:
        named, grid = {"auto": named["auto"]}, {}
    elif as_given := classifier.question.as_given:
        as_given.listed[0][0].check_room("to evaluate, use fewer labels or examples")
    named |= {"saved": classifier.recipe} if seen else {}
    recipes = list(dict.fromkeys([*named.values(), *grid.values(), *candidates]))

    asked = [texts[row] for row in fresh]
    with_hidden = definition.suits_a_probe(engine)
    found = engine.compare(asked, classifier.question, recipes, progress, with_hidden)
    warn_of_notes(found.fullest.notes, stacklevel=2, unscored="are left out")
    usable = ~np.isnan(found.probs).any((0, 2))
    rows, under = fresh[usable], dict(zip(recipes, found.probs[:, usable], strict=True))
    answers, groups = np.asarray(y)[rows], [splits.group_of(texts[row]) for row in rows]
    check_size(groups, answers.tolist())
    hidden = None if found.hidden is None else found.hidden[usable]
    probs = {name: under[recipe] for name, recipe in named.items()}
    if seen:
        probs["saved"] = definition.correction.apply(probs["saved"], False, hidden)
    variants = np.stack([under[recipe] for recipe in candidates])
    probs["calibrated"] = cross_fitted(Rows(variants, answers, groups, hidden), step)
    cells = {cell: under[recipe] for cell, recipe in grid.items()}
    return Candidates(rows, answers, probs, cells, groups)
