"""Time the kernels against PyTorch. Writes JSON, and beside it tables and a plot."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.kernel import report, run
from benchmarks.kernel.cases import SUITES

parser = argparse.ArgumentParser(prog="python -m benchmarks.kernel", description=__doc__)
parser.add_argument("--suite", choices=SUITES, default="full")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--passes", type=int, default=5, help="turns that each contender gets")
parser.add_argument("--compile-all", action="store_true", help="torch.compile for every shape")
parser.add_argument("--output", type=Path, help="default: benchmarks/results/kernel-DEVICE.json")
parser.add_argument("--report", type=Path, help="only make the tables and plot, from this file")
options = parser.parse_args()

path = options.report or options.output or machine.RESULTS / f"kernel-{options.device}.json"
if not options.report:
    machine.save(
        path, run.measure(options.suite, options.device, options.passes, options.compile_all)
    )
results = json.loads(path.read_text())
results = results.get("benchmark", results)  # the GPU check's file holds one
tables = report.tables(results)
path.with_suffix(".md").write_text(tables)
report.plot(results, path.with_suffix(".png"))
print(tables)
