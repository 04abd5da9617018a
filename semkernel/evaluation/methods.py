"""Each method's probabilities for the same rows. Nothing is scored on rows it was fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from semkernel._utils.arrays import Floats, Ints, checked_probs
from semkernel.calibration import selection
from semkernel.classifier.fitting import digest
from semkernel.errors import InputError

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier
    from semkernel.engine.core import Progress

GRID_K = (50, 100, 200, 500, 1000)
GRID_TAU = (0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95)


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


def check_size(texts: Sequence[str], y: Sequence[int]) -> None:
    if len(set(texts)) < selection.MIN_ROWS or len(set(y)) < 2:
        raise InputError(
            f"evaluating needs at least {selection.MIN_ROWS} different rows and two classes, "
            f"got {len(set(texts))} and {len(set(y))}"
        )


def from_probabilities(probs: Any, y: Sequence[int], numbers: Sequence[int]) -> Candidates:
    """`numbers` are the rows' places in their file, for messages."""
    probs = np.asarray(probs, dtype=float)
    rows = np.flatnonzero(~np.isnan(probs).any(1))
    check_size([str(row) for row in rows], [y[row] for row in rows.tolist()])
    sums = probs.sum(1)
    # Each rounded probability may be off by half a percent.
    if (wrong := np.flatnonzero(abs(sums - 1) > min(0.005 * probs.shape[1] + 0.01, 0.1))).size:
        raise InputError(
            f"row {numbers[wrong[0]] + 1}: the probabilities sum to {sums[wrong[0]]:g}"
        )
    given, answers = checked_probs((probs / sums[:, None])[rows]), np.asarray(y)[rows]
    calibrated = selection.cross_fitted(given[None], answers, rows.tolist())
    return Candidates(rows, answers, {"given": given, "calibrated": calibrated})


def from_classifier(
    classifier: "Classifier",
    texts: Sequence[str],
    y: Sequence[int],
    progress: "Progress | None" = None,
) -> Candidates:
    """Scores every method and the whole grid, from one pass of the model over each prompt."""
    from semkernel.scoring.recipe import Recipe

    engine, definition = classifier.engine, classifier.definition
    k, seen = definition.recipe.k, set(definition.correction.fitted_on)
    texts, is_default = definition.layout.texts(texts), definition.recipe.open_weight > 0
    fresh = np.array([row for row, text in enumerate(texts) if digest(text) not in seen], dtype=int)
    if len(fresh) < selection.MIN_ROWS:
        raise InputError("the classifier was fitted on these rows; evaluate it on others")
    named = {
        method: Recipe.resolve(method, k, definition.tau, is_default)
        for method in ("constrained", "semantic", "auto")
    }
    named |= {"saved": classifier.recipe} if seen else {}
    ks = [each for each in GRID_K if each <= engine.source.max_k] or [engine.source.max_k]
    grid = {
        Cell(each, tau): Recipe.resolve("semantic", each, tau) for each in ks for tau in GRID_TAU
    }
    candidates = classifier.candidate_recipes()
    recipes = list(dict.fromkeys([*named.values(), *grid.values(), *candidates]))

    asked = [texts[row] for row in fresh]
    with_hidden = definition.suits_a_probe(engine)
    found = engine.compare(asked, classifier.question, recipes, progress, with_hidden)
    usable = ~np.isnan(found.probs).any((0, 2))
    rows, under = fresh[usable], dict(zip(recipes, found.probs[:, usable], strict=True))
    answers, groups = np.asarray(y)[rows], [digest(texts[row]) for row in rows]
    check_size(groups, answers.tolist())
    hidden = None if found.hidden is None else found.hidden[usable]
    probs = {name: under[recipe] for name, recipe in named.items()}
    if seen:
        probs["saved"] = definition.correction.apply(probs["saved"], False, hidden)
    variants = np.stack([under[recipe] for recipe in candidates])
    probs["calibrated"] = selection.cross_fitted(variants, answers, groups, hidden)
    return Candidates(rows, answers, probs, {cell: under[recipe] for cell, recipe in grid.items()})
