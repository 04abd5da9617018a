"""The tasks, and which rows fit and which are reported."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

N_FIT, N_REPORT = 200, 400


class Example(NamedTuple):
    text: str
    label: str
    share: float | None = None  # of the raters who chose the task's last label


@dataclass
class Task:
    labels: list[str]
    fit: list[Example]  # settings are chosen on these, and `Classifier.fit` is given them
    report: list[Example]
    class_shares: dict[str, float] | None = None


def _split(examples: list[Example], n_report: int = N_REPORT) -> Task:
    labels = sorted({example.label for example in examples})
    drawn = random.Random(0).sample(examples, N_FIT + n_report)
    return Task(labels, drawn[:N_FIT], drawn[N_FIT:])


def _read(path: Path, with_shares: bool = False) -> list[Example]:
    with path.open(encoding="utf-8", newline="") as file:
        return [
            Example(row["text"], row["label"], float(row["score"]) if with_shares else None)
            for row in csv.DictReader(file)
        ]


def _mostly_harmless(data: Path) -> Task:
    examples, rng = _read(data / "hate_offensive/all.csv"), random.Random(0)
    rng.shuffle(examples)
    harmless = [Example(e.text, "harmless") for e in examples if e.label == "neither"]
    offensive = [Example(e.text, "offensive") for e in examples if e.label != "neither"]

    def draw(n: int) -> list[Example]:
        drawn = [offensive.pop() if i < n // 20 else harmless.pop() for i in range(n)]
        return rng.sample(drawn, n)

    shares = {"harmless": 0.95, "offensive": 0.05}
    return Task(list(shares), draw(N_FIT), draw(N_REPORT), shares)


def _banking77(data: Path) -> Task:
    """On fewer rows, since 77 labels of several words take many passes."""
    return _split(_read(data / "banking77/test.csv"), n_report=100)


def _hub_goemotions(_: Path) -> Task:
    from datasets import load_dataset

    rows = load_dataset("google-research-datasets/go_emotions", "simplified", split="test")
    names = rows.features["labels"].feature.names
    return _split(
        [Example(r["text"], names[r["labels"][0]]) for r in rows if len(r["labels"]) == 1]
    )


def _hub_civil_comments(_: Path) -> Task:
    from datasets import load_dataset

    return _split(
        [
            Example(
                row["text"], "toxic" if row["toxicity"] >= 0.5 else "non-toxic", row["toxicity"]
            )
            for row in load_dataset("google/civil_comments", split="test")
            if 0.3 <= row["toxicity"] <= 0.7
        ]
    )


TASKS: dict[str, Callable[[Path], Task]] = {
    "goemotions": lambda data: _split(_read(data / "goemotions/test.csv")),
    "tweeteval_emotion": lambda data: _split(_read(data / "tweeteval_emotion/test.csv")),
    "ag_news": lambda data: _split(_read(data / "ag_news/test.csv")),
    "sst2": lambda data: _split(_read(data / "sst2/test.csv")),
    "civil_comments": lambda data: _split(_read(data / "civil_comments_reannotated/all.csv", True)),
    "hate_95_5": _mostly_harmless,
    "stanford_politeness": lambda data: _split(_read(data / "stanford_politeness/all.csv")),
    "banking77": _banking77,
    "hub_goemotions": _hub_goemotions,
    "hub_civil_comments": _hub_civil_comments,
}
