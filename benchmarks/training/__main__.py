"""Compare calibrated training with plain training. Finished runs are kept, so it resumes."""

import argparse
import functools
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.training import report
from benchmarks.training.runs import COMPARED, SETTINGS, TASKS, Run, perform
from semkernel.training.finetuning import Schedule

SWEEP = [(5, 1.0), (10, 1.0), (30, 1.0), (100, 1.0), (10, 0.3), (10, 3.0), (10, 10.0)]

parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a folder for each task")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--tasks", nargs="+", default=TASKS)
parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=list(COMPARED))
parser.add_argument("--rows", type=int, default=2000, help="for training; 0 for all")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--max-length", type=int, default=64)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--sweep", choices=SETTINGS, help="vary its bins and weight on the last task")
parser.add_argument("--jobs", type=int, default=1, help="runs at once; a GPU has room for many")
parser.add_argument("--cache", type=Path, default=Path(".benchmarks/training"))
parser.add_argument("--output", type=Path, default=machine.RESULTS / "training.md")
options = parser.parse_args()


def runs_of(task: str, name: str, setting: dict[str, Any]) -> list[tuple[str, Run]]:
    schedule = Schedule(options.epochs, 32, options.learning_rate, options.max_length)
    return [
        (name, Run(options.model, task, options.rows, replace(schedule, seed=seed), **setting))
        for seed in range(options.seeds)
    ]


def main() -> None:
    compared, swept = [], []
    for task, name in itertools.product(options.tasks, options.methods):
        compared += runs_of(task, name, SETTINGS[name])
    for bins, weight in SWEEP if options.sweep else ():
        setting = SETTINGS[options.sweep] | {"bins": bins, "weight": weight}
        swept += runs_of(options.tasks[-1], f"{options.sweep}, {bins} bins, λ {weight:g}", setting)

    options.cache.mkdir(parents=True, exist_ok=True)
    runs = dict.fromkeys(run for _, run in compared + swept)
    waiting = [run for run in runs if not run.path(options.cache).exists()]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        job = functools.partial(perform, data=options.data, cache=options.cache)
        for done, _ in enumerate(pool.map(job, waiting), 1):
            print(f"{done} of {len(waiting)} runs", flush=True)

    results, image = report.collect(compared, options.cache), options.output.with_suffix(".png")
    report.plot(results, image)
    text = f"""# Calibrated training

{Path(options.model).name}, {options.rows or "all"} rows with any that are held out, \
{options.epochs} epochs at a learning rate of {options.learning_rate:g}. \
In percent: mean ± standard deviation over {options.seeds} seeds.

{report.scores(results)}
![Reliability]({image.name})
"""
    if len(options.tasks) > 1:
        text += "\n## Means over the tasks\n\n" + report.means(results)
    if {"pinned", "temperature"} <= set(options.methods):
        text += "\n## What pinning adds to a temperature, in Brier score\n\n"
        text += report.differences(results, "pinned", "temperature")
    if swept:
        text += "\n## Bins and λ\n\n" + report.scores(report.collect(swept, options.cache))
    options.output.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
