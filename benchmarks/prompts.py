"""`auto` against the constrained softmax, on prompts that a user would write. It resumes."""

import argparse
import string
from pathlib import Path
from typing import Any

import numpy as np

import semkernel as sk
from benchmarks import machine
from benchmarks.paper import cache
from benchmarks.paper.tasks import TASKS, Task
from semkernel.models.loading import load_model

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "google/flan-t5-base"]
NOUNS = {"tweeteval_emotion": "emotion", "ag_news": "topic", "sst2": "sentiment"}
ONLY_UNLISTED = {
    "goemotions": "emotion",
    "financial_phrasebank": "sentiment",
    "sib200_english": "topic",
    "hate_95_5": "tone",
}
UNLISTED = "labels not listed"


def ways_to_ask(task: Task, noun: str) -> dict[str, dict[str, Any]]:
    """The classifier's arguments for each."""

    def coded(codes: str, kind: str) -> dict[str, Any]:
        labels = dict(zip(task.labels, codes, strict=False))
        options = "".join(f"{code}. {label}\n" for label, code in labels.items())
        template = f"What is the {noun}?\n{options}Answer with the {kind}.\n\nText: {{text}}"
        return {"labels": labels, "template": template, "answer_start": "Answer:"}

    shortest_last = sorted(task.fit, key=lambda example: -len(example.text))
    examples = {example.label: example.text for example in shortest_last}
    return {
        UNLISTED: {
            "labels": task.labels,
            "template": f"What is the {noun} of this text? Answer with one word.\n\nText: {{text}}",
            "answer_start": f"The {noun} is",
        },
        "an example of each": {
            "labels": task.labels,
            "examples": [(text, label) for label, text in examples.items()],
            "answer_start": "Label:",
        },
        "digits": coded("123456789", "number"),
        "letters": coded(string.ascii_uppercase, "letter"),
    }


def compare(model: Any, task: Task, n_rows: int, folder: Path, **options: Any) -> list[float]:
    """The label mass, and then the Brier score and accuracy of `constrained` and of `auto`."""
    texts, answers, _ = zip(*task.report[:n_rows], strict=True)
    y, figures = [task.labels.index(answer) for answer in answers], []
    for method in ("constrained", "auto"):
        classifier = cache.classifier(model, folder=folder, method=method, **options)
        result = classifier.classify(texts, warn=False)
        probs = np.nan_to_num(result.probs, nan=1 / len(task.labels))  # a text that it cannot read
        figures += [sk.metrics.brier(probs, y), sk.metrics.accuracy(probs, y)]
    return [np.nanmean(result.label_mass), *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompts", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--rows", type=int, default=100, help="half as many where labels are listed"
    )
    parser.add_argument("--cache", type=Path, default=cache.FOLDER)
    parser.add_argument("--output", type=Path, default=machine.RESULTS / "prompts.md")
    given = parser.parse_args()

    rows, briers = [], []
    for name in given.models:
        model = load_model(name, None, None, False)
        for task_name, noun in (NOUNS | ONLY_UNLISTED).items():
            task = TASKS[task_name](given.data)
            for way, options in ways_to_ask(task, noun).items():
                if way != UNLISTED and task_name in ONLY_UNLISTED:
                    continue
                n_rows = given.rows if way == UNLISTED else given.rows // 2
                mass, brier, right, auto_brier, auto_right = compare(
                    model, task, n_rows, given.cache, **options
                )
                briers += [(brier, auto_brier)] * (way == UNLISTED)
                changes = f"{auto_brier - brier:+.3f}", f"{auto_right - right:+.2f}"
                cells = f"{mass:.2f}", f"{brier:.3f}", f"{right:.2f}", *changes
                rows.append([Path(name).name, task_name, way, *cells])
                print(*rows[-1], flush=True)
    header = ["Model", "Task", "Prompt", "Label mass", "Brier", "Accuracy"]
    table = machine.markdown_table([*header, "Brier with auto", "Accuracy with auto"], rows)
    before, after = np.mean(briers, 0)
    about = (
        f"The constrained softmax, and what `auto` changes. Where the labels are not listed, on\n"
        f"{given.rows} rows, the mean Brier score goes from {before:.3f} to {after:.3f} "
        f"({after / before - 1:+.0%}). Other prompts get {given.rows // 2} rows."
    )
    given.output.write_text(f"# Users' prompts\n\n{about}\n\n{table}", encoding="utf-8")
