"""Fits on few answers, and on texts of uneven classes, beside no fit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import semkernel as sk
from benchmarks.paper import cache
from benchmarks.paper.tasks import Task
from semkernel._utils.arrays import Floats
from semkernel.classifier import fitting, shares
from semkernel.classifier.fitting import Rows

FEW = 10, 20, 50
N_TEXTS, N_DRAWS_OF_ANSWERS, N_DRAWS_OF_TEXTS = 200, 12, 4
_LEAST_ROWS = 3  # of a class, for it to be in a mix


class Read(NamedTuple):
    """All of a task's rows, as the model read them."""

    rows: Rows
    is_open: bool


def read(model: Any, task: Task, folder: Path, **options: Any) -> Read:
    classifier = cache.classifier(model, task.labels, folder, **options)
    examples = task.fit + task.report
    texts = classifier.question.layout.texts(e.text for e in examples)
    found = classifier.engine.compare(texts, classifier.question, [classifier.recipe], None, True)
    y = np.array([task.labels.index(each.label) for each in examples])
    is_open = classifier.definition.open_prompt is not None
    scored = np.flatnonzero(~np.isnan(found.probs).any((0, 2)))
    rows = Rows(found.probs, y, texts, found.hidden).take(scored)
    return Read(rows, is_open)


def change_in_log_loss(rows: Rows, n_answers: int) -> float:
    """On the other rows, as a mean over several draws."""
    changes = []
    for seed in range(N_DRAWS_OF_ANSWERS):
        order = np.random.default_rng(seed).permutation(len(rows.y))
        fit, rest = fitting.with_answers(rows.take(order[:n_answers])), rows.take(order[n_answers:])
        after, before = (sk.metrics.nll(p, rest.y) for p in (fit.probs(rest), rest.variants[0]))
        changes.append(after - before)
    return float(np.mean(changes))


def mixes(y: Any) -> Iterator[Floats]:
    """Yields even shares; then each of the four largest classes at 5%, and from 60% to 95%."""
    counts = np.bincount(y)
    even = (counts >= _LEAST_ROWS) / (counts >= _LEAST_ROWS).sum()
    yield even
    for label in np.argsort(-counts)[:4]:
        for share in (0.05, 0.6, 0.7, 0.85, 0.95):
            mix = even * (1 - share) / (1 - even[label])
            mix[label] = share
            yield mix


def changes_in_brier(task: Read, mix: Floats) -> Floats:
    """With no shares, without the probe, and with even shares. Fits draw on the other half."""
    (probs,), y, _, hidden = task.rows
    n_labels, changes = probs.shape[1], []
    for seed in range(N_DRAWS_OF_TEXTS):
        rng = np.random.default_rng(seed)
        by_class = np.lexsort([rng.random(len(y)), y])
        pool, rest = by_class[::2], by_class[1::2]
        chances, weights = (mix[y[rows]] / np.bincount(y[rows])[y[rows]] for rows in (pool, rest))
        drawn = rng.choice(pool, N_TEXTS, p=chances / chances.sum())
        even = shares.with_shares(probs[drawn], [1.0] * n_labels, False, task.is_open)
        found = [
            shares.without_shares(probs[drawn], hidden[drawn] if task.is_open else None).apply(
                probs, False, hidden
            ),
            shares.without_shares(probs[drawn], None).apply(probs, False),
            even.apply(probs, False),
            probs,
        ]
        errors = ((np.array(found) - np.eye(n_labels)[y]) ** 2).sum(-1)[:, rest]
        briers = np.average(errors, 1, weights)
        changes.append(briers[:-1] - briers[-1])
    return np.mean(changes, 0)
