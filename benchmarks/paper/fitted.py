"""What texts and answers add, and a class for texts that fit no label, on one pair."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import semkernel as sk
from benchmarks.paper import peers
from benchmarks.paper.measure import classifier_for
from benchmarks.paper.tasks import Task
from semkernel._utils.arrays import Ints
from semkernel.classifier import choosing, fitting
from semkernel.classifier.fitting import Rows

FEW = 50
_ROWS_OF_EACH_KIND = 100  # for `other`


def briers(model: Any, task: Task, folder: Path, **options: Any) -> dict[str, float]:
    """Fits on the task's fitting rows, and scores the reported ones."""
    classifier = classifier_for(model, task, folder, **options)
    given, rest = (
        _read(classifier, [each.text for each in rows], task.answers(rows))
        for rows in (task.fit, task.report)
    )

    def with_answers(rows: Any) -> float:
        return sk.metrics.brier(fitting.with_answers(given.take(rows)).probs(rest), rest.y)

    def with_texts(**shares: Any) -> float:
        probs = classifier.fit(given.groups, **shares).classify(rest.groups, warn=False).probs
        return sk.metrics.brier(probs, rest.y)

    def by_regression(rows: Any) -> float:
        fit = given.take(rows)
        probs = peers.regression_on_embeddings(fit.groups, fit.y, rest.groups, len(task.labels))
        return sk.metrics.brier(probs, rest.y)

    everything = np.arange(len(given.y))
    draws = np.array_split(everything, round(len(everything) / FEW))
    return {
        "nothing": sk.metrics.brier(rest.variants[0], rest.y),
        "texts": with_texts(),
        "texts and shares": with_texts(class_shares=task.class_shares or "even"),
        f"{FEW} random": np.mean(list(map(with_answers, draws))),
        f"{FEW} chosen": with_answers(choosing.covering(given.variants[0], given.hidden, FEW)),
        f"regression, {FEW}": np.mean(list(map(by_regression, draws))),
        f"{len(task.fit)} answers": with_answers(everything),
        f"regression, {len(task.fit)}": by_regression(everything),
    }


def finding_others(model: Any, task: Task, folder: Path, **options: Any) -> dict[str, float]:
    """Scores as many texts that fit no label as that fit one. Each half is fitted on the other."""
    classifier, n = (
        classifier_for(model, task, folder, other="other", **options),
        _ROWS_OF_EACH_KIND,
    )
    texts = [*(each.text for each in task.report[:n]), *task.others[:n]]
    rows = _read(classifier, texts, np.r_[task.answers(task.report[:n]), [len(task.labels)] * n])
    probs, is_other, fitted = rows.variants[0], rows.y == len(task.labels), rows.variants[0].copy()
    for half in np.arange(len(rows.y)) % 2 == [[0], [1]]:
        fit, held = (rows.take(np.flatnonzero(each)) for each in (~half, half))
        fitted[half] = fitting.with_answers(fit).probs(held)
    is_right = probs.argmax(1) == rows.y
    return {
        "AUROC": roc_auc_score(is_other, probs[:, -1]),
        "Others found": is_right[is_other].mean(),
        "The rest right": is_right[~is_other].mean(),
        "The rest called other": (probs.argmax(1) == len(task.labels))[~is_other].mean(),
        "Brier": sk.metrics.brier(probs, rows.y),
        f"AUROC with {n} answers": roc_auc_score(is_other, fitted[:, -1]),
        f"Brier with {n} answers": sk.metrics.brier(fitted, rows.y),
    }


def _read(classifier: sk.Classifier, texts: list[str], y: Ints) -> Rows:
    recipes = [classifier.recipe]
    found = classifier.engine.compare(texts, classifier.question, recipes, with_hidden=True)
    scored = np.flatnonzero(~np.isnan(found.probs).any((0, 2)))
    return Rows(found.probs, y, texts, found.hidden).take(scored)
