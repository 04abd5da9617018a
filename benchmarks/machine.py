"""What every results file records about where it was made."""

import json
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"


def describe(device: str = "cpu") -> dict[str, Any]:
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("torch", "triton", "transformers")},
        "commit": _commit(),
    }


def save(path: Path, results: dict[str, Any]) -> None:
    """As JSON with a line for each record, which keeps diffs readable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(results, indent=1)
    innermost = r"\{\n[^{}]*\}"
    path.write_text(re.sub(innermost, lambda m: re.sub(r"\n *", " ", m[0]), text) + "\n")


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _commit() -> str | None:
    """None outside a checkout."""
    status, output = subprocess.getstatusoutput("git describe --always --dirty")
    return None if status else output


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor()
