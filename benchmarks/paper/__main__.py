"""Our methods beside the paper's, with its table, figure and grid. It resumes where it stopped."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks import machine
from benchmarks.paper import cache, fitted, measure, peers, report
from benchmarks.paper.tasks import TASKS
from semkernel.evaluation import plots
from semkernel.models.loading import load_model

HUB = [task for task in TASKS if task.startswith("hub_")]
LOCAL = [task for task in TASKS if task not in HUB]
LARGE, ROWS_FOR_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 60
SUITES = {
    "small": {
        "HuggingFaceTB/SmolLM2-360M-Instruct": LOCAL,
        "google/flan-t5-base": [task for task in LOCAL if task != "sib200_chinese"],  # no tokens
        LARGE: [
            "goemotions",
            "tweeteval_emotion",
            "ag_news",
            "financial_phrasebank",
            "sib200_english",
            "hwu64",
        ],
    },
    "paper": {"Qwen/Qwen3-1.7B": HUB, "microsoft/Phi-4-mini-instruct": HUB},
}
# The zero-shot pipeline takes a pass for each label, and a fit needs 200 further rows.
FOR_THE_PIPELINE = ["goemotions", "tweeteval_emotion", "ag_news", "sst2", "civil_comments", *HUB]
FOR_FITS = [*FOR_THE_PIPELINE, "hate_95_5", "hwu64", "banking77", "clinc150"]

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

pairs, fits, others, pipeline = {}, {}, {}, {}
for name in options.models or suite:
    model = load_model(name, None, None, False)
    for task_name in options.tasks or suite.get(name, next(iter(suite.values()))):
        print(name, task_name, flush=True)
        pair, task = (Path(name).name, task_name), TASKS[task_name](options.data)
        if task_name in FOR_THE_PIPELINE:
            pipeline[task_name] = peers.zero_shot_pipeline(task, options.cache)
        if name == LARGE:
            task = replace(task, report=task.report[:ROWS_FOR_LARGE])
        pairs[pair] = measure.score(model, task, options.cache)
        pairs[pair].probs[peers.SIMILARITY] = peers.nearest_name(task)
        if name != LARGE and task_name in FOR_FITS:
            fits[pair] = fitted.briers(model, task, options.cache, encoder=peers.ENCODER)
        for encoder in (None, peers.ENCODER) if name != LARGE and task.others else ():
            found = fitted.finding_others(model, task, options.cache, encoder=encoder)
            others[pair[0], task_name + ", encoder" * bool(encoder)] = found
    del model

drawn = next((pair for pair in pairs if "goemotions" in pair[1]), next(iter(pairs)))
methods = ("constrained", "semantic", "semantic, tau 0.2", "auto", "auto, encoder")
figure = plots.reliability({m: pairs[drawn].probs[m] for m in methods}, pairs[drawn].y, 15)
figure.suptitle(", ".join(drawn))
figure.savefig(image := output.with_suffix(".png"), dpi=80)
text = "# Zero-shot calibration\n" + report.tables(pairs, fits, others, pipeline)
output.write_text(f"{text}\n![Reliability]({image.name})\n", encoding="utf-8")
print(text)
