"""How often the error bound is broken, on made-up classifiers and on real ones. It resumes."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.error_bound import tasks
from benchmarks.error_bound.simulation import (
    MAX_ERROR,
    POPULATIONS,
    Population,
    learn_then_test,
    naive,
    simulate,
)
from semkernel.classifier import fitting

N_ROWS, N_SIMULATED, N_FITS, N_DRAWS = 500, 4000, 3, 500
BOUNDS = 0.05, 0.1, 0.2
COLUMNS = ["Reached", "Broken", "Answered", "Naive: broken", "Naive: answered"]


def outcomes(populations: list[Population], n_draws: int, max_error: float) -> list[str]:
    ours, theirs = (
        np.mean([simulate(each, method, N_ROWS, n_draws, max_error) for each in populations], 0)
        for method in (learn_then_test, naive)
    )
    return [f"{share:.1%}" for share in (*ours, *theirs[1:])]


def fitted(rows: tasks.Rows) -> Iterator[Population]:
    """The rows that a fit has not seen are its population, so its true error is known."""
    for seed in range(N_FITS):
        order = np.random.default_rng(seed).permutation(len(rows.y))
        fit, rest = fitting.with_answers(rows.take(order[:N_ROWS])), rows.take(order[N_ROWS:])
        confidence, is_right = fitting.grade(fit.probs(rest), rest.y)
        yield Population(confidence, 1.0 - is_right)


parser = argparse.ArgumentParser(prog="python -m benchmarks.error_bound", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a folder for each data set")
parser.add_argument("--cache", type=Path, default=Path(".benchmarks/error-bound"))
options = parser.parse_args()

made_up = [[name, *outcomes([each], N_SIMULATED, MAX_ERROR)] for name, each in POPULATIONS.items()]
real = []
for name, task in tasks.TASKS.items():
    populations = list(fitted(tasks.read(name, options.data, options.cache)))
    about = [name, Path(task.model).name, f"{np.mean([p.error for p in populations]):.1%}"]
    real += [[*about, f"{each:.0%}", *outcomes(populations, N_DRAWS, each)] for each in BOUNDS]

text = f"""\
# The error bound

Each draw tests thresholds on {N_ROWS} rows, at 90% confidence. A bound is *broken* if the true
error of the rows that it answers exceeds it, which may happen in 10% of the draws. *Answered* is
the mean share of all rows, with 0 where the bound was not *reached*. The naive threshold is the
lowest whose observed error is within the bound.

## Made-up classifiers

A bound of {MAX_ERROR:.0%}, and {N_SIMULATED:,} draws each: a rate of 10% shows as 9 to 11%.

{machine.markdown_table(["True error", *COLUMNS], made_up)}
## Real classifiers

{N_FITS} fits on {N_ROWS} answers, each with {N_DRAWS} draws from the rows that it has not seen.

{machine.markdown_table(["Task", "Model", "Error of all rows", "Bound", *COLUMNS], real)}"""
(machine.RESULTS / "error-bound.md").write_text(text, encoding="utf-8")
print(text)
