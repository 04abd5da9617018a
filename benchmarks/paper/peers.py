"""What people would use otherwise."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from benchmarks.paper.tasks import Task
from semkernel._utils import splits
from semkernel._utils.arrays import Floats, Ints
from semkernel._utils.iteration import chunks
from semkernel.models.encoder import SentenceEncoder

PIPELINE, SIMILARITY = "bart-large-mnli", "MiniLM alone"
_NLI, ENCODER = "facebook/bart-large-mnli", "sentence-transformers/all-MiniLM-L6-v2"
# The pipeline takes a pass for each label of each row, so it gets only the first reported rows.
_MOST_ROWS, _MOST_PASSES = 100, 1400
_INVERSE_PENALTIES = (0.1, 1, 10, 100, 1000)
SHARPNESS = 18
_VECTORS: dict[str, Floats] = {}


def zero_shot_pipeline(task: Task, cache: Path) -> Floats:
    rows = []
    for example in task.report[: min(_MOST_ROWS, _MOST_PASSES // len(task.labels))]:
        key = json.dumps([_NLI, task.labels, example.text])
        path = cache / hashlib.sha256(key.encode()).hexdigest()[:24]
        if not path.exists():
            found = nli_pipeline()(example.text, task.labels, batch_size=len(task.labels))
            by_label = dict(zip(found["labels"], found["scores"], strict=True))
            path.with_suffix(".part").write_text(json.dumps([by_label[x] for x in task.labels]))
            path.with_suffix(".part").replace(path)
        rows.append(json.loads(path.read_text()))
    return np.array(rows)


def nearest_name(task: Task) -> Floats:
    """Compares each text's embedding with those of the labels' names."""
    return softmax(
        SHARPNESS * _embed([each.text for each in task.report]) @ _embed(task.labels).T, 1
    )


def regression_on_embeddings(texts: list[str], y: Ints, others: list[str], n_labels: int) -> Floats:
    """Its penalty is chosen as ours are: on the same folds, by the Brier score."""
    x = _embed(texts)

    def predict(c: float, fit: Ints, held: Floats) -> Floats:
        if len(set(y[fit])) == 1:
            return np.eye(n_labels)[y[fit[:1]].repeat(len(held))]
        model = LogisticRegression(C=c, max_iter=1000).fit(x[fit], y[fit])
        probs = np.zeros((len(held), n_labels))
        probs[:, model.classes_] = model.predict_proba(held)
        return probs

    def held_out_brier(c: float) -> float:
        wanted, folds = np.eye(n_labels)[y], splits.folds(y, texts)
        return sum(((predict(c, fit, x[held]) - wanted[held]) ** 2).sum() for fit, held in folds)

    best = min(_INVERSE_PENALTIES, key=held_out_brier)
    return predict(best, np.arange(len(y)), _embed(others))


@functools.cache
def nli_pipeline() -> Any:
    return transformers.pipeline("zero-shot-classification", _NLI)


def _embed(texts: list[str]) -> Floats:
    for batch in chunks([text for text in texts if text not in _VECTORS], 512):
        _VECTORS.update(zip(batch, sentence_encoder().embed(batch).double().numpy(), strict=True))
    return np.array([_VECTORS[text] for text in texts])


@functools.cache
def sentence_encoder() -> SentenceEncoder:
    return SentenceEncoder(ENCODER, None, False)
