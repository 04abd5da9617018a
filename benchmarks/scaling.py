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
from benchmarks.memory import peak_ray_bytes

EXAMPLES = Path(__file__).parents[1] / "examples" / "messages.csv"
CLASSIFY = [sys.executable, "-m", "semkernel", "classify", "-l", "joy,anger,fear", "--overwrite"]


def classify(folder: Path, source: str, *options: str) -> tuple[float, float]:
    """Seconds from start to exit, and the peak resident MB."""
    command = [*CLASSIFY, source, *options]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def write_rows(path: Path, n_rows: int, messages_in_a_row: int = 1) -> str:
    with EXAMPLES.open() as source, path.open("w", newline="") as file:
        texts = itertools.cycle(row["text"] for row in csv.DictReader(source))
        joined = (" ".join(itertools.islice(texts, messages_in_a_row)) for _ in range(n_rows))
        rows = ((i, f"{text} ({i})") for i, text in enumerate(joined))
        csv.writer(file).writerows(itertools.chain([("id", "text")], rows))
    return path.name


def tiny_model(folder: Path) -> list[str]:
    """The options for a tiny random model, so that the rows' own memory would show."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tiny = tokenizer.train_new_from_iterator([EXAMPLES.read_text(), " joy anger fear"], 1000)
    config = transformers.GPT2Config(vocab_size=len(tiny), n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "tiny")
    tiny.save_pretrained(folder / "tiny")
    return ["-m", "tiny", "--batch-size", "128", "--template", "{text}"]


def memory(folder: Path) -> str:
    options, peaks = tiny_model(folder), {}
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


def ray_memory(folder: Path) -> str:
    """With texts as long as a review: about 550 characters."""
    options = [*tiny_model(folder), "--ray", "--workers", "1"]
    peaks = []
    for n_rows in (10_000, 100_000):
        source = write_rows(folder / "in.csv", n_rows, messages_in_a_row=10)
        driver = subprocess.Popen([*CLASSIFY, source, "-o", "out.csv", *options], cwd=folder)
        peaks.append([f"{peak / 2**20:.0f}" for peak in peak_ray_bytes(driver)])
    rows = zip(["Driver", "Object store"], *peaks, strict=True)
    return markdown_table(["Peak MB", "10,000 rows", "100,000 rows"], list(map(list, rows)))


def ray(folder: Path, n_rows: int = 1536) -> str:
    source = write_rows(folder / "in.csv", n_rows)
    options = ["-o", "out.csv", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    options += ["--answer-start", "Label:"]  # one prompt
    setups = {"one process": [], **{f"Ray, {n}": ["--ray", "--workers", str(n)] for n in (1, 2)}}
    rows = []
    for name, extra in setups.items():
        seconds = classify(folder, source, *options, *extra)[0]
        rows.append([name, f"{seconds:.0f}", f"{n_rows / seconds:.1f}"])
    return markdown_table(["Workers", "Seconds", "Rows a second"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {"memory": memory, "ray": ray, "ray-memory": ray_memory}
    parser.add_argument("what", choices=measures)
    measure = measures[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(Path(scratch)))
