"""Texts with answers, made from parts so that the tests need no data set."""

import csv
import itertools

from tests.conftest import ROOT

EXAMPLE_FILE = ROOT / "examples" / "messages.csv"
LABELS = ["joy", "anger", "fear"]
_FEELINGS = {
    "joy": ["delighted", "so happy", "thrilled", "overjoyed"],
    "anger": ["furious", "so angry", "outraged", "livid"],
    "fear": ["terrified", "so scared", "frightened", "afraid"],
}
_FRAMES = [
    "I am {}.",
    "She was {} at the news.",
    "We are all {} today!",
    "Honestly, {}.",
    "He sounds {}",
]
_ROWS = [
    (frame.format(_FEELINGS[label][i]), label)
    for frame, i, label in itertools.product(_FRAMES, range(4), LABELS)
]
TEXTS, ANSWERS = map(list, zip(*_ROWS, strict=True))


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def answered_file(path):
    return write_csv(path, [("text", "label"), *_ROWS])
