"""What people would use otherwise."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from benchmarks.paper.tasks import Task
from semkernel._utils import splits
from semkernel._utils.arrays import Floats, Ints
from semkernel._utils.iteration import chunks

PIPELINE, REGRESSION = "bart-large-mnli", "MiniLM and logistic regression"
_NLI, _ENCODER = "facebook/bart-large-mnli", "sentence-transformers/all-MiniLM-L6-v2"
# The pipeline takes a pass for each label of each row, so it gets only the first reported rows.
_MOST_ROWS, _MOST_PASSES = 100, 1400
_INVERSE_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


def zero_shot_pipeline(task: Task, cache: Path) -> Floats:
    rows = []
    for example in task.report[: min(_MOST_ROWS, _MOST_PASSES // len(task.labels))]:
        key = json.dumps([_NLI, task.labels, example.text])
        path = cache / hashlib.sha256(key.encode()).hexdigest()[:24]
        if not path.exists():
            found = _pipeline()(example.text, task.labels, batch_size=len(task.labels))
            by_label = dict(zip(found["labels"], found["scores"], strict=True))
            path.with_suffix(".part").write_text(json.dumps([by_label[x] for x in task.labels]))
            path.with_suffix(".part").replace(path)
        rows.append(json.loads(path.read_text()))
    return np.array(rows)


def regression_on_embeddings(task: Task) -> Floats:
    """Its penalty is chosen as ours are: on the same folds, by the Brier score."""
    texts = [example.text for example in task.fit]
    x, y = _embed(texts), np.array([task.labels.index(example.label) for example in task.fit])

    def predict(c: float, fit: Ints, held: Floats) -> Floats:
        model = LogisticRegression(C=c, max_iter=1000).fit(x[fit], y[fit])
        probs = np.zeros((len(held), len(task.labels)))
        probs[:, model.classes_] = model.predict_proba(held)
        return probs

    def held_out_brier(c: float) -> float:
        wanted, folds = np.eye(len(task.labels))[y], splits.folds(y, texts)
        return sum(((predict(c, fit, x[held]) - wanted[held]) ** 2).sum() for fit, held in folds)

    best = min(_INVERSE_PENALTIES, key=held_out_brier)
    return predict(best, np.arange(len(y)), _embed([example.text for example in task.report]))


@functools.cache
def _pipeline() -> Any:
    return transformers.pipeline("zero-shot-classification", _NLI)


@torch.no_grad()
def _embed(texts: list[str]) -> Floats:
    """The normalised mean of the tokens' states, as sentence-transformers takes it."""
    model = transformers.AutoModel.from_pretrained(_ENCODER)
    tokenizer, sums = transformers.AutoTokenizer.from_pretrained(_ENCODER), []
    for batch in chunks(texts, 8):
        inputs = tokenizer(
            batch, padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        sums.append((model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums)).double().numpy()
