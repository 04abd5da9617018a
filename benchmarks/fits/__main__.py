"""Whether a fit does harm on few answers, uneven classes or repeated texts. It resumes."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.fits import repeats, tasks
from benchmarks.paper import cache
from benchmarks.paper.tasks import TASKS
from semkernel.models.loading import load_model

SMALL = ["sst2", "tweeteval_emotion", "ag_news"]
ALL = [*SMALL, "civil_comments"]
PAIRS = {
    "google/flan-t5-base": ALL,
    "HuggingFaceTB/SmolLM2-360M-Instruct": ALL,
    "google/flan-t5-small": SMALL,
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMALL,
}
PROMPTS = {"The default prompts": {}, "One prompt": {"answer_start": "Label:"}}
N_ROWS, N_DRAWS = 1000, 100

parser = argparse.ArgumentParser(prog="python -m benchmarks.fits", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a folder for each data set")
parser.add_argument("--cache", type=Path, default=cache.FOLDER)
options = parser.parse_args()

found = {prompts: {} for prompts in PROMPTS}
for name, own in PAIRS.items():
    model = load_model(name, None, None, False)
    for task in own:
        for prompts, asked in PROMPTS.items():
            print(name, task, prompts, flush=True)
            read = tasks.read(model, TASKS[task](options.data), options.cache, **asked)
            briers = np.array(
                [tasks.changes_in_brier(read, mix) for mix in tasks.mixes(read.rows.y)]
            )
            few = [tasks.change_in_log_loss(read.rows, n) for n in tasks.FEW]
            found[prompts][Path(name).name, task] = [*few, *briers[0], *briers.max(0)]

header = ["Model", "Task", *(f"{n} answers" for n in tasks.FEW)]
header += [f"{mix}: {fit}" for mix in ("Even", "Worst") for fit in ("texts", "no probe", "`even`")]
sections = ""
for prompts, pairs in found.items():
    figures = np.array(list(pairs.values()))
    pairs |= {("Mean", ""): figures.mean(0), ("Worst", ""): figures.max(0)}
    rows = [[*pair, *(f"{each:+.3f}" for each in row)] for pair, row in pairs.items()]
    sections += f"## {prompts}\n\n{machine.markdown_table(header, rows)}\n"
bounds = [
    [name, *(f"{share:.0%}" for share in repeats.outcomes(scenario, N_ROWS, N_DRAWS))]
    for name, scenario in repeats.SCENARIOS.items()
]

text = f"""\
# Fits beside no fit

Each figure is a change, so less is better, and a mean over several draws. For answers it is in the
log-loss of the other rows. For {tasks.N_TEXTS} texts it is in the Brier score: on even classes,
and on the worst of the mixes that give one class from 5% to 95%. *Texts* is `fit(texts)`, and
`even` is `class_shares="even"`. The settings were chosen on these same tasks.

{sections}## An error bound where texts repeat

A bound of {repeats.MAX_ERROR:.0%} at {repeats.CONFIDENCE_LEVEL:.0%} confidence, in {N_DRAWS}
made-up files of {N_ROWS:,} rows. It is *broken* if later rows are wrong more often than that.

{machine.markdown_table(["File", "Reached", "Broken", "Answered"], bounds)}"""
(machine.RESULTS / "fits.md").write_text(text, encoding="utf-8")
print(text)
