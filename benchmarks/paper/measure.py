"""Every method on one pair of a model and a task."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import semkernel as sk
from benchmarks.paper.cache import cached
from benchmarks.paper.tasks import Task
from semkernel import metrics
from semkernel.evaluation.methods import GRID_K, GRID_TAU, Candidates, Cell
from semkernel.scoring.recipe import Recipe

_AUTO = Recipe.resolve("auto", 50, None, default_prompt=True)
UNFITTED = {
    "constrained": Recipe.resolve("constrained", 50, None),
    "semantic": Recipe.resolve("semantic", 50, None),
    "semantic, tau 0.2": Recipe.resolve("semantic", 50, 0.2),
    "auto, neighbours alone": Recipe.resolve("auto", 50, None),
    "auto, no softening": replace(_AUTO, softening=0),
}
# Each is also fitted.
ABLATIONS = {
    "": _AUTO,
    ", no neighbours": replace(_AUTO, tau=None),
    ", one prompt": replace(_AUTO, open_weight=0),
}


def score(model: Any, task: Task, cache: Path) -> tuple[Candidates, float]:
    """Probabilities on the reported rows, and the mean label mass. Fits see the other rows only."""
    classifier = cached(sk.Classifier(model, task.labels), cache)
    fit_texts, answers, _ = zip(*task.fit, strict=True)
    texts = classifier.question.layout.texts(example.text for example in task.report)

    named = UNFITTED | {f"auto{suffix}": recipe for suffix, recipe in ABLATIONS.items()}
    grid = {Cell(k, tau): Recipe(k, tau) for k in GRID_K for tau in GRID_TAU}
    found = classifier.engine.compare(texts, classifier.question, [*named.values(), *grid.values()])
    probs = dict(zip(named, found.probs, strict=False))

    def fitted(recipe: Recipe, *given: Any, **options: Any) -> Any:
        classifier._unfitted_recipe = recipe
        return classifier.fit(fit_texts, *given, **options).classify(texts, warn=False).probs

    probs["fit(texts)"] = fitted(_AUTO)
    for suffix, recipe in ABLATIONS.items():
        shares = task.class_shares or "even"
        probs[f"fit(texts, class_shares){suffix}"] = fitted(recipe, class_shares=shares)
    for suffix, recipe in ABLATIONS.items():
        probs[f"fit(texts, answers){suffix}"] = fitted(recipe, answers)
    probs["fit(texts, answers), no probe"] = fitted(_AUTO, answers, probe=False)

    truth = np.array([task.labels.index(example.label) for example in task.report])
    # A text that the model cannot read gets even probabilities, from every method.
    even = 1 / len(task.labels)
    probs = {method: np.nan_to_num(each, nan=even) for method, each in probs.items()}
    cells = dict(zip(grid, np.nan_to_num(found.probs[len(named) :], nan=even), strict=True))
    return Candidates(np.arange(len(texts)), truth, probs, cells), float(
        np.nanmean(found.fullest.label_mass)
    )


def figures(probs: Any, y: Any) -> dict[str, float]:
    measures = (metrics.brier, metrics.nll, metrics.ece, metrics.macro_f1, metrics.auroc)
    found = {measure.__name__: measure(probs, y) for measure in measures}
    return found | {"noise_floor": metrics.noise_floor(probs)}
