"""Runs the suite, and boils pytest-benchmark's output down to a median for each contender."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine


def measure(suite: str, device: str, passes: int, compile_all: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "raw.json")
        options = [f"--suite={suite}", f"--device={device}", f"--passes={passes}"]
        options += ["--compile-all"] * compile_all
        options += [f"--benchmark-json={raw}", "--benchmark-quiet", "--tb=short", "-qx"]
        pytest = [sys.executable, "-m", "pytest", str(Path(__file__).parent), *options]
        # pytest-benchmark times nothing if it believes itself an xdist worker.
        environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
        subprocess.run(pytest, check=True, env=environment)
        entries = json.loads(raw.read_text())["benchmarks"]

    rounds = defaultdict(list)
    for entry in entries:
        rounds[json.dumps(entry["extra_info"])] += entry["stats"]["data"]
    cases: dict[str, dict[str, Any]] = {}
    for key, seconds in rounds.items():
        info = json.loads(key)
        blank = info["case"] | {"mode": info["mode"], "logits_bytes": info["logits_bytes"]}
        case = cases.setdefault(json.dumps(blank), {"case": blank, "us": {}, "extra_bytes": {}})
        microseconds = 1e6 * statistics.median(seconds) / info["calls_per_round"]
        case["us"][info["contender"]] = round(microseconds, 1)
        case["extra_bytes"][info["contender"]] = info["extra_bytes"]
    results = {"machine": machine.describe(device), "cases": list(cases.values())}
    return results | ({"copy_gb_per_s": _copy_bandwidth()} if device == "cuda" else {})


def _copy_bandwidth() -> float:
    """Bytes read and written each second by a copy of 1 GB on the GPU."""
    source, target = torch.empty(2, 1 << 28, device="cuda")
    times = []
    for _ in range(20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(5):
            target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 5)
    return round(2 * source.nbytes / statistics.median(times) / 1e6, 1)
