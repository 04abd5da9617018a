"""The time of the default's two prompts, against the listed prompt alone. They take turns."""

import argparse
import time
from pathlib import Path

import numpy as np

import semkernel as sk
from benchmarks.machine import markdown_table
from benchmarks.paper.tasks import TASKS
from benchmarks.prompts import MODELS
from semkernel._utils.iteration import chunks

parser = argparse.ArgumentParser(prog="python -m benchmarks.open_prompt", description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--models", nargs="+", default=MODELS)
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["sst2", "goemotions"])
options = parser.parse_args()


def ratio(pair: list[sk.Classifier], texts: list[str], at_once: int) -> str:
    seconds = np.zeros(2)
    for batch in chunks(texts, at_once):
        for i, classifier in enumerate(pair):
            start = time.perf_counter()
            classifier.classify(batch, warn=False)
            seconds[i] += time.perf_counter() - start
    return f"{seconds[0] / seconds[1]:.2f}×"


rows = []
for name in options.models:
    for task_name in options.tasks:
        task = TASKS[task_name](options.data)
        pair = [sk.Classifier(name, task.labels, method=m) for m in ("auto", "constrained")]
        texts = [example.text for example in task.report]
        ratio(pair, texts[:2], 2)  # fills the prefix caches
        rows.append([name, task_name, ratio(pair, texts[2:66], 32), ratio(pair, texts[66:74], 1)])
print(markdown_table(["Model", "Task", "32 texts in a call", "One text"], rows))
