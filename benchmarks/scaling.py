"""`semkernel classify` as files grow, and as Ray workers are added."""

import argparse
import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.machine import markdown_table
from semkernel.classifier.prompt import DEFAULT_QUESTION

EXAMPLES = Path(__file__).parents[1] / "examples" / "messages.csv"


def classify(folder: Path, source: str, *options: str) -> tuple[float, float]:
    """Seconds from start to exit, and the peak resident MB."""
    command = [sys.executable, "-m", "semkernel", "classify", source, "-l", "joy,anger,fear"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--overwrite", *options], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def write_rows(path: Path, n_rows: int) -> str:
    with EXAMPLES.open() as source, path.open("w", newline="") as file:
        texts = itertools.cycle(row["text"] for row in csv.DictReader(source))
        rows = ((i, f"{next(texts)} ({i})") for i in range(n_rows))
        csv.writer(file).writerows(itertools.chain([("id", "text")], rows))
    return path.name


def memory(folder: Path) -> str:
    """With a tiny random model, so that the rows' own memory would show."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tiny = tokenizer.train_new_from_iterator([EXAMPLES.read_text(), " joy anger fear"], 1000)
    config = transformers.GPT2Config(vocab_size=len(tiny), n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "tiny")
    tiny.save_pretrained(folder / "tiny")
    options = ["-m", "tiny", "--batch-size", "128", "--template", "{text}"]
    peaks = {}
    for n_rows in (10_000, 100_000):
        chain = [write_rows(folder / "in.csv", n_rows), "a.parquet", "b.xlsx", "c.json"]
        for source, target in itertools.pairwise(chain):
            peak = classify(folder, source, "-o", target, *options)[1]
            peaks.setdefault(f"{Path(source).suffix} to {Path(target).suffix}", []).append(
                f"{peak:.0f}"
            )
    return markdown_table(
        ["Peak MB", "10,000 rows", "100,000 rows"], [[k, *v] for k, v in peaks.items()]
    )


def ray(folder: Path, n_rows: int = 1536) -> str:
    source = write_rows(folder / "in.csv", n_rows)
    options = ["-o", "out.csv", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    options += ["--question", DEFAULT_QUESTION]  # one prompt, as in `benchmarks.classifier`
    setups = {"one process": [], **{f"Ray, {n}": ["--ray", "--workers", str(n)] for n in (1, 2)}}
    rows = []
    for name, extra in setups.items():
        seconds = classify(folder, source, *options, *extra)[0]
        rows.append([name, f"{seconds:.0f}", f"{n_rows / seconds:.1f}"])
    return markdown_table(["Workers", "Seconds", "Rows a second"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "ray"])
    measure = {"memory": memory, "ray": ray}[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(Path(scratch)))
