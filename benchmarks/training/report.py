"""The comparison's tables and reliability plots."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

from benchmarks.machine import markdown_table
from benchmarks.training.runs import Run
from semkernel import metrics
from semkernel.training.held_out import collapsed_to

_MEASURES = {
    "Accuracy": metrics.accuracy,
    "Macro-F1": metrics.macro_f1,
    "Class-wise ECE": lambda probs, y: metrics.classwise_ece(probs, y, bins=10),
    "Brier": metrics.brier,
}

Results = dict[tuple[str, str], list[tuple[Any, Any]]]  # by task and method: each seed's probs, y


def collect(runs: list[tuple[str, Run]], cache: Path) -> Results:
    results: Results = defaultdict(list)
    for name, run in runs:
        saved = np.load(run.path(cache))
        results[run.task, name].append((saved["test"], saved["test_y"]))
        if name == "pinned":
            unscaled = softmax(np.log(saved["test"]) * saved["temperature"], 1)
            results[run.task, "pinned, before its temperature"].append((unscaled, saved["test_y"]))
    return results


def scores(results: Results) -> str:
    rows = [
        [
            *key,
            *(_spread([100 * f(*seed) for seed in seeds]) for f in _MEASURES.values()),
            str(sum(collapsed_to(*seed) is not None for seed in seeds)),
        ]
        for key, seeds in results.items()
    ]
    return markdown_table(["Task", "Method", *_MEASURES, "Collapsed"], rows)


def means(results: Results) -> str:
    by_method = defaultdict(list)
    for (_, method), seeds in results.items():
        by_method[method] += [[100 * f(*seed) for f in _MEASURES.values()] for seed in seeds]
    rows = [[name, *(f"{x:.1f}" for x in np.mean(runs, 0))] for name, runs in by_method.items()]
    return markdown_table(["Method", *_MEASURES], rows)


def differences(results: Results, method: str, baseline: str) -> str:
    """In Brier score, seed by seed."""
    rows = []
    for task in dict.fromkeys(task for task, _ in results):
        pairs = zip(results[task, method], results[task, baseline], strict=True)
        gaps = [100 * (metrics.brier(*ours) - metrics.brier(*theirs)) for ours, theirs in pairs]
        rows.append([task, ", ".join(f"{gap:+.2f}" for gap in gaps), f"{np.mean(gaps):+.2f}"])
    return markdown_table(["Task", "Each seed", "Mean"], rows)


def plot(results: Results, path: Path) -> None:
    tasks = list(dict.fromkeys(task for task, _ in results))
    figure = Figure(figsize=(3.6 * len(tasks) + 2, 3.6), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    for (task, method), seeds in results.items():
        found = metrics.reliability(
            *map(np.concatenate, zip(*seeds, strict=True)), bins=10, strategy="mass"
        )
        panels[task].plot(found.confidence, found.accuracy, ".-", label=method)
    for task, panel in panels.items():
        panel.axline((0.7, 0.7), slope=1, color="0.7", zorder=0)
        panel.set(title=task, xlabel="confidence", ylabel="accuracy")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def _spread(values: Any) -> str:
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=len(values) > 1):.1f}"
