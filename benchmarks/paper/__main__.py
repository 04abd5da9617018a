"""The paper's table, figure and grid, and our methods beside it. It resumes where it stopped."""

import argparse
from pathlib import Path

from benchmarks import machine
from benchmarks.paper import measure, report
from benchmarks.paper.tasks import TASKS
from semkernel.evaluation import plots
from semkernel.models.loading import load_model

LOCAL = [task for task in TASKS if not task.startswith("hub_")]
HUB = [task for task in TASKS if task.startswith("hub_")]
SUITES = {
    "small": {
        "HuggingFaceTB/SmolLM2-360M-Instruct": LOCAL,
        "google/flan-t5-base": LOCAL,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": ["goemotions"],
    },
    "paper": {"Qwen/Qwen3-1.7B": HUB, "microsoft/Phi-4-mini-instruct": HUB},
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
parser.add_argument("--suite", choices=SUITES, default="small", help="'paper' needs `datasets`")
parser.add_argument("--data", type=Path, help="for the small suite: a folder for each data set")
parser.add_argument("--models", nargs="+", help="in place of the suite's")
parser.add_argument("--tasks", nargs="+", choices=TASKS, help="in place of the suite's")
parser.add_argument("--cache", type=Path, default=Path(".benchmarks/evidence"))
parser.add_argument("--output", type=Path, default=machine.RESULTS / "calibration.md")
options = parser.parse_args()
suite = SUITES[options.suite]
if options.data is None and set(options.tasks or next(iter(suite.values()))) & set(LOCAL):
    parser.error("these tasks need --data")

pairs, label_mass = {}, {}
for name in options.models or suite:
    model = load_model(name, None, None, False)
    for task in options.tasks or suite.get(name, next(iter(suite.values()))):
        print(name, task, flush=True)
        pair = Path(name).name, task
        pairs[pair], label_mass[pair] = measure.score(
            model, name, TASKS[task](options.data), options.cache
        )
    del model

drawn = next((pair for pair in pairs if "goemotions" in pair[1]), next(iter(pairs)))
methods = ("constrained", "semantic", "semantic, tau 0.2", "auto", "fit(texts, answers)")
figure = plots.reliability({m: pairs[drawn].probs[m] for m in methods}, pairs[drawn].y, 15)
figure.suptitle(", ".join(drawn))
figure.savefig(image := options.output.with_suffix(".png"), dpi=80)
text = "# Zero-shot calibration\n" + report.tables(pairs, label_mass)
options.output.write_text(f"{text}\n![Reliability]({image.name})\n", encoding="utf-8")
print(text)
