"""The real tasks, each read by its model once and kept on disk."""

import csv
import functools
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

import semkernel as sk
from semkernel.classifier.fitted_texts import plain_digest
from semkernel.classifier.fitting import Rows
from semkernel.engine.records import as_text

PRUNE = 0.1  # 77 labels of several words would otherwise take many passes
_ROWS_AT_ONCE = 100


class Task(NamedTuple):
    model: str
    n_rows: int


TASKS = {
    "banking77": Task("HuggingFaceTB/SmolLM2-135M-Instruct", 3000),
    "sst2": Task("google/flan-t5-small", 1800),
    "ag_news": Task("google/flan-t5-small", 2500),
}


def read(name: str, data: Path, cache: Path) -> Rows:
    model, n_rows = TASKS[name]
    with (data / name / "test.csv").open(encoding="utf-8", newline="") as file:
        examples = list({plain_digest(row["text"]): row for row in csv.DictReader(file)}.values())
    labels = sorted({row["label"] for row in examples})
    random.Random(0).shuffle(examples)
    texts = [as_text(row["text"]) for row in examples[:n_rows]]

    @functools.cache
    def classifier() -> sk.Classifier:
        return sk.Classifier(model, labels, dtype="bfloat16", prune=PRUNE)

    cache.mkdir(parents=True, exist_ok=True)
    parts = []
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        block = texts[start : start + _ROWS_AT_ONCE]
        path = cache / f"{name}-{plain_digest(repr([model, labels, PRUNE, block]))}.npz"
        if not path.exists():
            print(name, start, flush=True)
            question, recipes = classifier().question, classifier().candidate_recipes()
            found = classifier().engine.compare(block, question, recipes, with_hidden=True)
            np.savez(partial := path.with_suffix(".part.npz"), found.probs, found.hidden)
            partial.replace(path)
        with np.load(path) as saved:
            parts.append(list(saved.values()))
    variants, hidden = zip(*parts, strict=True)
    y = np.array([labels.index(row["label"]) for row in examples[:n_rows]])
    return Rows(
        np.concatenate(variants, 1), y, list(map(plain_digest, texts)), np.concatenate(hidden)
    )
