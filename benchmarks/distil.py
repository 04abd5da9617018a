"""A student against its teacher: python -m benchmarks.distil --data DIR

Each task's figures are kept as they are found, so a run that is stopped goes on from there.
"""

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import semkernel as sk
from benchmarks.paper.tasks import Example, read
from semkernel._utils.iteration import chunks
from semkernel.cli.options import DEFAULT_ENCODER, DEFAULT_MODEL

TASKS = "hwu64", "ag_news", "tweeteval_emotion"
FOLDER = Path(".benchmarks/students")
N_TEXTS, N_TEST, _BLOCK = 2000, 1000, 250


def split(data: Path, task: str) -> tuple[list[str], list[Example]]:
    """Gives the texts to distil on, and other rows to test on."""
    rng, test = random.Random(1), read(data / task / "test.csv")
    rng.shuffle(test)
    train = read(path) if (path := data / task / "train.csv").exists() else test[N_TEST:]
    return [each.text for each in rng.sample(train, N_TEXTS)], test[:N_TEST]


def measure(data: Path, task: str) -> dict[str, Any]:
    texts, test = split(data, task)
    labels = sorted({each.label for each in test})
    teacher = sk.Classifier(DEFAULT_MODEL, labels, encoder=DEFAULT_ENCODER)
    start = time.perf_counter()
    report = sk.distil(teacher, texts, FOLDER / task, resume=True, overwrite=True)
    found: dict[str, Any] = {"minutes": (time.perf_counter() - start) / 60, **report._asdict()}

    models = {"teacher": teacher, "student": sk.Classifier(FOLDER / task)}
    blocks: dict[str, list[Any]] = {name: [] for name in models}
    seconds: Counter[str] = Counter()
    for block in chunks([each.text for each in test], _BLOCK):
        for name, model in models.items():  # in turns, so that a slow spell hits both
            start = time.perf_counter()
            blocks[name].append(model.classify(block, warn=False).probs)
            seconds[name] += time.perf_counter() - start
    probs = np.stack([np.concatenate(each) for each in blocks.values()])
    is_scored = ~np.isnan(probs).any((0, 2))
    y = np.array([labels.index(each.label) for each in test])[is_scored]
    for name, own in zip(models, probs[:, is_scored], strict=True):
        scores = sk.metrics.accuracy(own, y), sk.metrics.brier(own, y), N_TEST / seconds[name]
        found[name] = dict(zip(("accuracy", "brier", "speed"), scores, strict=True))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    print("| Task | Accuracy | Brier | Rows a second | Ratio | Agreement | Minutes |")
    for task in TASKS:
        if not (path := FOLDER / f"{task}.json").exists():
            path.write_text(json.dumps(measure(data, task)))
        found = json.loads(path.read_text())
        teacher, student = found["teacher"], found["student"]
        formats = {"accuracy": ".1%", "brier": ".3f", "speed": ".1f"}
        cells = [f"{teacher[key]:{how}} → {student[key]:{how}}" for key, how in formats.items()]
        cells += [f"{student['speed'] / teacher['speed']:.0f}×", f"{found['agreement']:.0%}"]
        print("", task, *cells, f"{found['minutes']:.0f}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
