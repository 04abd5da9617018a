"""The paper's table, figure and grid, and our methods beside it. It resumes where it stopped."""

import argparse
from pathlib import Path

from benchmarks import machine
from benchmarks.paper import cache, measure, peers, report
from benchmarks.paper.tasks import TASKS
from semkernel.evaluation import plots
from semkernel.models.loading import load_model

HUB = [task for task in TASKS if task.startswith("hub_")]
WIDER = ["stanford_politeness", "banking77"]
LOCAL = [task for task in TASKS if task not in HUB + WIDER]
SUITES = {
    "small": {
        "HuggingFaceTB/SmolLM2-360M-Instruct": LOCAL,
        "google/flan-t5-base": LOCAL,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": ["goemotions"],
    },
    "wider": {"HuggingFaceTB/SmolLM2-360M-Instruct": WIDER, "google/flan-t5-base": WIDER},
    "paper": {"Qwen/Qwen3-1.7B": HUB, "microsoft/Phi-4-mini-instruct": HUB},
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
parser.add_argument("--suite", choices=SUITES, default="small", help="'paper' needs `datasets`")
parser.add_argument("--data", type=Path, help="a folder for each data set")
parser.add_argument("--models", nargs="+", help="in place of the suite's")
parser.add_argument("--tasks", nargs="+", choices=TASKS, help="in place of the suite's")
parser.add_argument("--cache", type=Path, default=cache.FOLDER)
parser.add_argument("--output", type=Path, help="by default in benchmarks/results")
options = parser.parse_args()
suite = SUITES[options.suite]
stem = "calibration" if options.suite == "small" else f"calibration-{options.suite}"
output = options.output or machine.RESULTS / f"{stem}.md"
if options.data is None and set(options.tasks or next(iter(suite.values()))) - set(HUB):
    parser.error("these tasks need --data")

pairs, label_mass, tasks = {}, {}, {}
for name in options.models or suite:
    model = load_model(name, None, None, False)
    for task in options.tasks or suite.get(name, next(iter(suite.values()))):
        print(name, task, flush=True)
        pair = Path(name).name, task
        tasks[task] = TASKS[task](options.data)
        pairs[pair], label_mass[pair] = measure.score(model, tasks[task], options.cache)
    del model
for task, rows in tasks.items():
    print("peers", task, flush=True)
    regression = peers.regression_on_embeddings(rows)
    for pair in pairs:
        pairs[pair].probs |= {peers.REGRESSION: regression} if pair[1] == task else {}
pipeline = {task: peers.zero_shot_pipeline(rows, options.cache) for task, rows in tasks.items()}

drawn = next((pair for pair in pairs if "goemotions" in pair[1]), next(iter(pairs)))
methods = ("constrained", "semantic", "semantic, tau 0.2", "auto", "fit(texts, answers)")
figure = plots.reliability({m: pairs[drawn].probs[m] for m in methods}, pairs[drawn].y, 15)
figure.suptitle(", ".join(drawn))
figure.savefig(image := output.with_suffix(".png"), dpi=80)
text = "# Zero-shot calibration\n" + report.tables(pairs, label_mass, pipeline)
output.write_text(f"{text}\n![Reliability]({image.name})\n", encoding="utf-8")
print(text)
