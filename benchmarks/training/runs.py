"""One fine-tuning run, and its probabilities on disk."""

import csv
import dataclasses
import hashlib
import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.training.unpadded import unpad
from semkernel._utils.splits import group_of
from semkernel.training import CalibrationLoss
from semkernel.training.finetuning import FineTuning, Schedule, hold_out
from semkernel.training.loss import METHODS, PINNED

TASKS = ("hate_offensive", "sst2", "stanford_politeness")
N_SPARE, N_TEST = 500, 2000  # the spare rows calibrated the baselines of results/training-kl.md
COMPARED: dict[str, dict[str, Any]] = {
    "plain": {},
    "label smoothing": {"method": "label_smoothing"},
    "temperature": {"method": PINNED, "weight": 0.0},  # so on the same rows as the next
    "pinned": {"method": PINNED},
    "temperature on a fifth": {"method": "temperature"},
    "PB": {"method": "platt_binning"},
    "PBtop": {"method": "platt_binning_top"},
}
SETTINGS = COMPARED | {"PosCal": {"method": "poscal"}}
SETTINGS |= {f"{n}, kl": SETTINGS[n] | {"distance": "kl"} for n in ("PB", "PBtop", "PosCal")}


@dataclass(frozen=True)
class Run:
    model: str
    task: str
    rows: int  # for training; 0 for all
    schedule: Schedule
    method: str = "plain"
    bins: int = 10
    weight: float = 1.0
    distance: str = "squared"

    def path(self, cache: Path) -> Path:
        key = dataclasses.replace(self, model=Path(self.model).name)
        return cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.npz"


def split(data: Path, task: str, rows: int) -> list[list[tuple[str, str]]]:
    """Training and test rows: the same for every method and seed."""
    if (data / task / "train.csv").exists():
        train, test = (_shuffled(data / task / f"{name}.csv") for name in ("train", "test"))
    else:
        every = _shuffled(data / task / "all.csv")
        test, train = every[:N_TEST], every[N_TEST + N_SPARE :]
    return [train[: rows or None], test[:N_TEST]]


def perform(run: Run, data: Path, cache: Path) -> None:
    """Trains as `semkernel train` does, and saves the probabilities of the test rows."""
    parts = split(data, run.task, run.rows)
    names = sorted({label for _, label in parts[0]})
    texts, test_texts = ([text for text, _ in part] for part in parts)
    y, test_y = ([names.index(label) for _, label in part] for part in parts)
    rows = hold_out(texts, y, list(map(group_of, texts)), run.method, run.schedule.seed)
    loss, arguments = CalibrationLoss("platt_binning", weight=0), {"bf16": True}
    if run.method in (PINNED, *METHODS):
        loss = CalibrationLoss(run.method, bins=run.bins, weight=run.weight, distance=run.distance)
    if run.method == "label_smoothing":
        arguments["label_smoothing_factor"] = 0.1

    tuning = FineTuning(run.model, names, run.schedule)
    if not torch.cuda.is_available():
        arguments["use_cpu"] = True
        if tuning.model.config.model_type == "bert":
            read = tuning.tokenizer(texts + test_texts, split_special_tokens=True, verbose=False)
            unpad(tuning.model, {token for row in read.input_ids for token in row})
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        trainer = tuning.trainer(rows, loss, Path(folder), **arguments)
        trainer.train()
        np.savez(
            Path(folder, "run"),
            test=tuning.classifier().classify(test_texts).probs,
            test_y=test_y,
            temperature=trainer.temperature or 1,
        )
        os.replace(Path(folder, "run.npz"), run.path(cache))


def _shuffled(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    return random.Random(0).sample(rows, len(rows))
