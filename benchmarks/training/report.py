"""The comparison's tables and reliability plots."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.machine import markdown_table
from benchmarks.training.runs import Run
from semkernel import calibration, metrics

NAMES = {"plain": "plain", "poscal": "PosCal", "platt_binning": "PB", "platt_binning_top": "PBtop"}
_AFTERWARDS = {"plain + Platt": calibration.Platt, "plain + temperature": calibration.Temperature}
_MEASURES = {
    "Accuracy": metrics.accuracy,
    "Macro-F1": metrics.macro_f1,
    "Class-wise ECE": lambda probs, y: metrics.classwise_ece(probs, y, bins=10),
    "Brier": metrics.brier,
}

Results = dict[tuple[str, str], list[tuple[Any, Any]]]  # by task and method: each seed's probs, y


def collect(runs: list[Run], cache: Path, with_settings: bool = False) -> Results:
    results: Results = defaultdict(list)
    for run in runs:
        saved = np.load(run.path(cache))
        name = NAMES[run.method] + f", {run.distance}" * (run.method != "plain")
        name += f", {run.bins} bins, λ {run.weight:g}" * with_settings
        results[run.task, name].append((saved["test"], saved["test_y"]))
        for name, kind in _AFTERWARDS.items() if run.method == "plain" else ():
            probs = kind().fit(saved["dev"], saved["dev_y"]).transform(saved["test"])
            results[run.task, name].append((probs, saved["test_y"]))
    return results


def scores(results: Results) -> str:
    rows = [
        [*key, *(_spread([100 * f(*seed) for seed in seeds]) for f in _MEASURES.values())]
        for key, seeds in results.items()
    ]
    return markdown_table(["Task", "Method", *_MEASURES], rows)


def disagreements(results: Results) -> str:
    rows = []
    for task, method in (key for key in results if key[1].startswith("PB,")):
        counts = []
        for (plain, y), (pb, _) in zip(results[task, "plain"], results[task, method], strict=True):
            a, b = plain.argmax(1), pb.argmax(1)
            counts.append(
                [(a != b).sum(), ((b == y) & (a != y)).sum(), ((a == y) & (b != y)).sum()]
            )
        rows.append([task, method, str(len(y)), *map(_spread, np.transpose(counts))])
    header = ["Task", "Method", "Test rows", "Disagree", "Only PB right", "Only plain right"]
    return markdown_table(header, rows)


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
