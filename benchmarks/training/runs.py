"""One fine-tuning run, and its probabilities on disk."""

import csv
import dataclasses
import hashlib
import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from semkernel.training import CalibrationLoss
from semkernel.training.finetuning import FineTuning, Schedule

TASKS = ("hate_offensive", "sst2", "stanford_politeness")
N_DEV, N_TEST = 500, 2000


@dataclass(frozen=True)
class Run:
    model: str
    task: str
    rows: int  # for training; 0 for all
    schedule: Schedule
    method: str = "plain"
    bins: int = 10
    weight: float = 1.0
    distance: str = "kl"

    def path(self, cache: Path) -> Path:
        key = dataclasses.replace(self, model=Path(self.model).name)
        return cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.npz"


def split(data: Path, task: str, rows: int) -> list[list[tuple[str, str]]]:
    """Training, held-out and test rows: the same for every method and seed."""
    if task == "sst2":
        train, dev, test = (_shuffled(data / task / f"{n}.csv") for n in ("train", "dev", "test"))
    else:
        every = _shuffled(data / task / "all.csv")
        test, dev, train = every[:N_TEST], every[N_TEST:][:N_DEV], every[N_TEST + N_DEV :]
    return [train[: rows or None], dev[:N_DEV], test[:N_TEST]]


def perform(run: Run, data: Path, cache: Path) -> None:
    parts = split(data, run.task, run.rows)
    names = sorted({label for _, label in parts[0]})
    texts = [[text for text, _ in part] for part in parts]
    y = [[names.index(label) for _, label in part] for part in parts]
    loss = CalibrationLoss(weight=0)
    if run.method != "plain":
        loss = CalibrationLoss(run.method, bins=run.bins, weight=run.weight, distance=run.distance)
    tuning = FineTuning(run.model, names, run.schedule)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        tuning.trainer(texts[0], y[0], loss, Path(folder)).train()
        dev, test = (tuning.predict_proba(each).astype(np.float32) for each in texts[1:])
        np.savez_compressed(Path(folder, "run"), dev=dev, dev_y=y[1], test=test, test_y=y[2])
        os.replace(Path(folder, "run.npz"), run.path(cache))


def _shuffled(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    return random.Random(0).sample(rows, len(rows))
