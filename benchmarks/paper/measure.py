"""Every method on one pair of a model and a task."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import semkernel as sk
from benchmarks.paper.cache import CachedModel
from benchmarks.paper.tasks import Task
from semkernel import metrics
from semkernel.calibration import PriorCorrection, Temperature, selection
from semkernel.classifier.reader import checked_texts
from semkernel.evaluation.methods import GRID_K, GRID_TAU, Cell, Scored
from semkernel.scoring.recipe import Recipe

_AUTO = Recipe.resolve("auto", 50, None)
UNFITTED = {
    "constrained": Recipe.resolve("constrained", 50, None),
    "semantic": Recipe.resolve("semantic", 50, None),
    "semantic, tau 0.2": Recipe.resolve("semantic", 50, 0.2),
    "auto": _AUTO,
    "auto, neighbours alone": replace(_AUTO, softening=0),
    "auto, softening alone": replace(_AUTO, tau=None),
}


def score(model: Any, name: str, task: Task, cache: Path) -> tuple[Scored, float]:
    """Probabilities on the reported rows, and the mean label mass. Fits see the other rows only."""
    auto, constrained = (
        sk.Classifier(model, task.labels, method=m) for m in ("auto", "constrained")
    )
    for classifier in (auto, constrained):
        classifier.reader.source = CachedModel(classifier.reader.source, name, cache)
    fit_texts, answers, _ = zip(*task.fit, strict=True)
    texts, reader = checked_texts(example.text for example in task.report), auto.reader

    grid = {Cell(k, tau): Recipe(k, tau) for k in GRID_K for tau in GRID_TAU}
    found = reader.read(texts, reader.scorers([*UNFITTED.values(), *grid.values()]))
    probs = dict(zip(UNFITTED, found.probs, strict=False))

    plain, y = constrained.classify(fit_texts).probs, [task.labels.index(a) for a in answers]
    prior = PriorCorrection(class_shares=task.class_shares and list(task.class_shares.values()))
    for method, chain in {"prior": [prior], "prior, temperature": [prior, Temperature()]}.items():
        fitted = selection.fit_chain(chain, plain, y)
        probs[method] = selection.apply_chain(fitted, probs["constrained"])
    for classifier, suffix in ((auto, ""), (constrained, ", no neighbours")):
        classifier.fit(fit_texts, class_shares=task.class_shares)
        probs[f"fit(texts){suffix}"] = classifier.classify(texts).probs
        probs[f"fit(texts, answers){suffix}"] = (
            classifier.fit(fit_texts, answers).classify(texts).probs
        )

    truth = np.array([task.labels.index(example.label) for example in task.report])
    cells = dict(zip(grid, found.probs[len(UNFITTED) :], strict=True))
    return Scored(np.arange(len(texts)), truth, probs, cells), float(found.label_mass.mean())


def figures(probs: Any, y: Any) -> dict[str, float]:
    measures = (metrics.brier, metrics.nll, metrics.ece, metrics.macro_f1, metrics.auroc)
    found = {measure.__name__: measure(probs, y) for measure in measures}
    return found | {"noise_floor": metrics.noise_floor(probs)}
