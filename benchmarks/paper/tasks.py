"""The tasks, and which rows fit and which are reported."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from semkernel._utils.arrays import Ints

N_FIT, N_REPORT = 200, 400
# `auto`'s settings were chosen on these tasks, and only reported on the others.
DESIGN = (
    *("goemotions", "ag_news", "sst2", "civil_comments", "hate_95_5"),
    *("financial_phrasebank", "stanford_politeness", "sib200_english", "hwu64", "banking77"),
)
_FEW_ROWS = 150  # where a row is slow: many labels, or many tokens


class Example(NamedTuple):
    text: str
    label: str
    share: float | None = None  # of the raters who chose the task's last label


@dataclass
class Task:
    labels: list[str]
    fit: list[Example]  # `Classifier.fit` is given these
    report: list[Example]
    class_shares: dict[str, float] | None = None
    others: list[str] | None = None  # texts that fit no label

    def answers(self, examples: list[Example]) -> Ints:
        return np.array([self.labels.index(each.label) for each in examples])


def _split(examples: list[Example], n_report: int = N_REPORT) -> Task:
    labels = sorted({example.label for example in examples})
    drawn = random.Random(0).sample(examples, N_FIT + n_report)
    return Task(labels, drawn[:N_FIT], drawn[N_FIT:])


def read(path: Path, with_shares: bool = False) -> list[Example]:
    with path.open(encoding="utf-8", newline="") as file:
        return [
            Example(row["text"], row["label"], float(row["score"]) if with_shares else None)
            for row in csv.DictReader(file)
        ]


def _mostly_harmless(data: Path) -> Task:
    examples, rng = read(data / "hate_offensive/all.csv"), random.Random(0)
    rng.shuffle(examples)
    harmless = [Example(e.text, "harmless") for e in examples if e.label == "neither"]
    offensive = [Example(e.text, "offensive") for e in examples if e.label != "neither"]

    def draw(n: int) -> list[Example]:
        drawn = [offensive.pop() if i < n // 20 else harmless.pop() for i in range(n)]
        return rng.sample(drawn, n)

    shares = {"harmless": 0.95, "offensive": 0.05}
    return Task(list(shares), draw(N_FIT), draw(N_REPORT), shares)


def _clinc150(data: Path) -> Task:
    examples = read(data / "clinc150/test.csv")
    task = _split([each for each in examples if each.label != "oos"], _FEW_ROWS)
    task.others = random.Random(0).sample([e.text for e in examples if e.label == "oos"], _FEW_ROWS)
    return task


def _goemotions(data: Path) -> Task:
    task = _split(read(data / "goemotions/test.csv"))
    return replace(task, report=task.report[:200])


def _sampled(file: str, n_report: int = N_REPORT) -> Callable[[Path], Task]:
    return lambda data: _split(read(data / file), n_report)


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
    "goemotions": _goemotions,
    "tweeteval_emotion": _sampled("tweeteval_emotion/test.csv"),
    "ag_news": _sampled("ag_news/test.csv"),
    "sst2": _sampled("sst2/test.csv"),
    "civil_comments": lambda data: _split(read(data / "civil_comments_reannotated/all.csv", True)),
    "hate_95_5": _mostly_harmless,
    "stanford_politeness": _sampled("stanford_politeness/all.csv", _FEW_ROWS),
    "financial_phrasebank": _sampled("financial_phrasebank/all.csv", _FEW_ROWS),
    "sib200_english": _sampled("sib200/english.csv", _FEW_ROWS),
    "sib200_spanish": _sampled("sib200/spanish.csv", _FEW_ROWS),
    "sib200_chinese": _sampled("sib200/chinese.csv", 100),
    "hwu64": _sampled("hwu64/test.csv", _FEW_ROWS),
    "banking77": _sampled("banking77/test.csv", _FEW_ROWS),
    "clinc150": _clinc150,
    "hub_goemotions": _hub_goemotions,
    "hub_civil_comments": _hub_civil_comments,
}
