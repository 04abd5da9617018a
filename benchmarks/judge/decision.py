"""`Judge` beside transformers' decision pipeline, on tasks put as questions. It resumes."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import semkernel as sk
from benchmarks import machine
from benchmarks.paper.tasks import TASKS

INSTRUCTIONS = {
    "tweeteval_emotion": "Which emotion does the writer feel?",
    "ag_news": "What is the topic of this article?",
    "sst2": "What is the sentiment of this review?",
    "financial_phrasebank": "What is the sentiment of this news for investors?",
    "sib200_english": "What is this text about?",
    "hwu64": "What does the user want?",
}
_MOST_OPTIONS = 26  # of the pipeline, which has a letter for each

parser = argparse.ArgumentParser(prog="python -m benchmarks.judge.decision", description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a chat model")
parser.add_argument("--rows", type=int, default=50)
parser.add_argument("--cache", type=Path, default=Path(".benchmarks/judge"))
parser.add_argument("--output", type=Path, default=machine.RESULTS / "judge-tasks.md")
options = parser.parse_args()
judge = functools.cache(lambda: sk.Judge(options.model))
pipeline = functools.cache(
    lambda: transformers.pipeline("decision", options.model, dtype="float32")
)


def by_judge(texts: list[str], questions: dict[str, Any]) -> list[Any]:
    return judge().ask_batch(texts, questions)


def by_pipeline(texts: list[str], questions: dict[str, Any]) -> list[Any]:
    return [pipeline()({"state": text, "questions": questions}) for text in texts]


def graded(ask: Callable[..., list[Any]], name: str) -> list[float]:
    """Gives the accuracy and the Brier score."""
    task = TASKS[name](options.data)
    if ask is by_pipeline and len(task.labels) > _MOST_OPTIONS:
        return [np.nan, np.nan]
    rows, criteria = task.report[: options.rows], dict.fromkeys(task.labels)
    path = options.cache / Path(options.model).name / f"{name}-{ask.__name__}-{len(rows)}.json"
    if not path.exists():
        question = {"type": "choice", "instructions": INSTRUCTIONS[name], "criteria": criteria}
        answers = ask([each.text for each in rows], {"q": question})
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([each["q"]["probabilities"] for each in answers]))
    probs = np.array([[each[x] for x in task.labels] for each in json.loads(path.read_text())])
    probs, y = probs / probs.sum(1, keepdims=True), task.answers(rows)
    print(name, ask.__name__, flush=True)
    return [sk.metrics.accuracy(probs, y), sk.metrics.brier(probs, y)]


found = {name: graded(by_judge, name) + graded(by_pipeline, name) for name in INSTRUCTIONS}
found["Mean, where both answer"] = np.mean([x for x in found.values() if not np.isnan(x[-1])], 0)
table = machine.markdown_table(
    ["Task", "Judge: accuracy", "Brier", "Pipeline: accuracy", "Brier"],
    [[name, *(f"{x:.2f}".replace("nan", "refused") for x in row)] for name, row in found.items()],
)
about = f"{Path(options.model).name} in float32, on {options.rows} rows of each task."
options.output.write_text(f"# Tasks put as questions\n\n{about}\n\n{table}", encoding="utf-8")
print(table)
