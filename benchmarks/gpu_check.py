"""Everything that needs a GPU, in one command with no network and no install step.

Each stage is a process of its own, so a crash or a time-out in one does not stop the others.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine

ROOT = Path(__file__).parents[1]
PYTHON = (sys.executable, "-m")


@dataclass
class Stage:
    name: str
    command: list[str]
    seconds: float
    environment: dict[str, str] = field(default_factory=dict)


def plan(device: str, benchmark_file: Path, rates_file: Path) -> list[list[Stage]]:
    """Groups that follow one another. The stages in a group run side by side."""
    on_gpu = device == "cuda"
    targets = {"SEMKERNEL_TEST_TARGETS": "triton,cuda" if on_gpu else "cpu"}

    def tests(name: str, workers: int, *selection: str) -> Stage:
        command = [*PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection]
        if on_gpu and find_spec("xdist"):
            command += ["-n", str(min(workers, os.cpu_count() or 1))]
        return Stage(name, command if on_gpu else [*command, "--collect-only"], 170, targets)

    def sanitizer(tool: str) -> Stage:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        command += ["--kernel-name", "regex=(scan|select|dots|table|vote)_kernel"]
        command += [*PYTHON, "semkernel", "doctor", "--require=triton", "--require=cuda"]
        # Torch's allocator would hide a stray access inside a larger block.
        return Stage(
            f"compute-sanitizer {tool}", command, 170, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        )

    suite = "tests/equivalence"
    names = ("values", "layout", "properties", "sharing", "linear")
    plain = [f"{suite}/test_{name}.py" for name in names]
    benchmark = ["--suite", "offline" if on_gpu else "tiny", "--passes", "3" if on_gpu else "1"]
    benchmark += ["--device", device, "--output", str(benchmark_file)]
    rates = ["--output", str(rates_file), *([] if on_gpu else ["--tiny", "--rows=4", "--turns=1"])]
    return [
        [Stage("build", [*PYTHON, "semkernel", "doctor", "--build"], 120)],
        [
            tests("equivalence", 8, *plain, "-m", "not hub"),
            tests("temperature", 4, f"{suite}/test_temperature.py"),
            tests("malformed arguments", 4, f"{suite}/test_malformed.py"),
            tests("real shapes", 2, f"{suite}/test_real_shapes.py", "-m", "not hub"),
            tests("CUDA graphs and streams", 1, f"{suite}/test_gpu_manners.py"),
            tests("torch.compile and autograd", 2, f"{suite}/test_torch_manners.py"),
            tests("generate", 4, "tests/generation", "-m", "not hub"),
            tests("classifier and Judge", 2, "tests/classifier/test_devices.py"),
            *([sanitizer("memcheck"), sanitizer("racecheck")] if on_gpu else []),
        ],
        [Stage("rows a second", [*PYTHON, "benchmarks.throughput", *rates], 150)],
        [Stage("benchmark", [*PYTHON, "benchmarks.kernel", *benchmark], 240)],
    ]


def run_stage(stage: Stage, deadline: float) -> dict[str, Any]:
    start = time.monotonic()
    if not shutil.which(stage.command[0]):
        return {"status": "skipped", "seconds": 0, "output": f"{stage.command[0]} was not found"}
    with subprocess.Popen(
        stage.command,
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | stage.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=max(0, min(stage.seconds, deadline - start)))[0]
            status = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            status, output = "timed out", process.communicate()[0]
    summaries = re.findall(r"^\d+ passed.*|[A-Z]+ SUMMARY.*", output, re.MULTILINE)
    shown = "; ".join(summaries) if status == "passed" else output[-4000:]
    return {"status": status, "seconds": round(time.monotonic() - start), "output": shown}


def run_groups(groups: list[list[Stage]], seconds: float) -> dict[str, dict[str, Any]]:
    deadline, outcomes = time.monotonic() + seconds, {}
    for group in groups:
        with ThreadPoolExecutor(len(group)) as pool:
            finished = pool.map(lambda stage: run_stage(stage, deadline), group)
            for stage, outcome in zip(group, finished, strict=True):
                outcomes[stage.name] = outcome
                print(f"{stage.name}: {outcome['status']} in {outcome['seconds']} s", flush=True)
                print(outcome["output"], flush=True)
    return outcomes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=machine.RESULTS / "gpu.json")
    parser.add_argument("--seconds", type=float, default=560, help="the limit for all stages")
    parser.add_argument("--dry-run", action="store_true", help="try the logic on the CPU")
    options = parser.parse_args(arguments)
    if not (options.dry_run or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --dry-run tries this command's logic on the CPU")
    device = "cpu" if options.dry_run else "cuda"

    results: dict[str, Any] = {"machine": machine.describe(device), "device": device}
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.json") for name in ("benchmark", "rows a second")}
        results["stages"] = run_groups(plan(device, *files.values()), options.seconds)
        results |= {name: json.loads(x.read_text()) for name, x in files.items() if x.exists()}
    machine.save(options.output, results)
    return int(any(s["status"] in ("failed", "timed out") for s in results["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
