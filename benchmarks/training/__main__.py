"""Compare calibrated training with plain training. Finished runs are kept, so it resumes."""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks import machine
from benchmarks.training import report
from benchmarks.training.runs import TASKS, Run, perform
from semkernel.training.finetuning import Schedule

parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a folder for each task")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--tasks", nargs="+", default=TASKS, help="the last also gets the sweep")
parser.add_argument("--rows", type=int, default=2000, help="for training; 0 for all")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--distances", nargs="+", choices=["kl", "squared"], default=["kl"])
parser.add_argument("--no-sweep", action="store_true")
parser.add_argument("--jobs", type=int, default=1, help="runs at once; a GPU has room for many")
parser.add_argument("--cache", type=Path, default=Path(".benchmarks/training"))
parser.add_argument("--output", type=Path, default=machine.RESULTS / "training.md")
options = parser.parse_args()

schedule = Schedule(options.epochs, learning_rate=options.learning_rate, max_length=64)
schedules = [replace(schedule, seed=seed) for seed in range(options.seeds)]
compared = [
    Run(options.model, task, options.rows, each, method, distance=distance)
    for task in options.tasks
    for method in report.NAMES
    for distance in (["kl"] if method == "plain" else options.distances)
    for each in schedules
]
settings = [(5, 1.0), (10, 1.0), (30, 1.0), (100, 1.0), (10, 0.3), (10, 3.0), (10, 10.0)]
swept = [
    Run(
        options.model,
        options.tasks[-1],
        options.rows,
        each,
        "platt_binning",
        bins,
        weight,
        distance,
    )
    for distance in options.distances
    for bins, weight in settings
    for each in schedules
    if not options.no_sweep
]

options.cache.mkdir(parents=True, exist_ok=True)
waiting = [run for run in dict.fromkeys(compared + swept) if not run.path(options.cache).exists()]
with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
    job = functools.partial(perform, data=options.data, cache=options.cache)
    for done, _ in enumerate(pool.map(job, waiting), 1):
        print(f"{done} of {len(waiting)} runs", flush=True)

results, image = report.collect(compared, options.cache), options.output.with_suffix(".png")
report.plot(results, image)
text = f"""# Calibrated training

{Path(options.model).name}, {options.rows or "all"} training rows, {options.epochs} epochs. \
In percent: mean ± standard deviation over {options.seeds} seeds.

{report.scores(results)}
![Reliability]({image.name})

## Rows on which PB and plain training disagree

{report.disagreements(results)}"""
if swept:
    text += "\n## Bins and λ\n\n" + report.scores(report.collect(swept, options.cache, True))
options.output.write_text(text, encoding="utf-8")
print(text)
