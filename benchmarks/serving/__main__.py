"""The endpoint under load.

callers   sixteen at once against one, on the tasks and students of `benchmarks.distil`
soak      5,000 requests from 32 callers on tiny models, with the server's memory
"""

import argparse
import contextlib
import functools
import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import psutil

import semkernel as sk
from benchmarks import distil
from benchmarks.serving import soak
from benchmarks.serving.process import served
from benchmarks.timing import in_turns
from semkernel._utils.iteration import chunks

_CALLERS, _TURNS = 16, 3
_ROWS_IN_A_TURN = {"teacher": 64, "student": 240}


def send(url: str, callers: int, texts: list[str]) -> None:
    """Each caller sends its share of the texts, one to a request."""

    def caller(number: int) -> None:
        with contextlib.closing(HTTPConnection(url.split("/")[2])) as connection:
            for text in texts[number::callers]:
                body = json.dumps({"texts": [text]}).encode()
                connection.request("POST", "/v1/classify", body, soak.JSON)
                [_] = json.load(connection.getresponse())["results"]

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(caller, range(callers)))


def callers(data: Path) -> None:
    print(f"| Task | Model | One caller, rows a second | {_CALLERS} callers | Ratio |")
    for task in distil.TASKS:
        test = distil.split(data, task)[1]
        labels = ",".join(sorted({each.label for each in test}))
        options = {"teacher": ("--labels", labels), "student": ("--model", distil.FOLDER / task)}
        for name, size in _ROWS_IN_A_TURN.items():
            blocks = list(chunks([each.text for each in test], size))[: _TURNS + 1]
            with served(*options[name]) as (url, _):
                both = {str(n): functools.partial(send, url, n) for n in (1, _CALLERS)}
                one, many = in_turns(both, blocks).values()
            cells = task, name, f"{size / one:.1f}", f"{size / many:.1f}", f"{one / many:.1f}×"
            print("", *cells, "", sep=" | ", flush=True)


def soaked() -> None:
    from tests.generation import tiny
    from tests.models import trained

    with tempfile.TemporaryDirectory() as name:
        model, saved = Path(name, "model"), Path(name, "student.json")
        for each in tiny.model(), tiny.tokenizer():
            each.save_pretrained(model)
        (student := sk.Classifier(trained.saved(Path(name, "student")))).save(saved)
        asked, counts = soak.cases(student, sk.Judge(model), 400), Counter[str]()
        with served("--model", model, "--classifier", saved) as (url, process):
            for seed in range(5):
                counts += soak.run(url, asked, 1000, callers=32, seed=seed)
                megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
                print(
                    f"{counts.total():,} requests: {dict(counts)}, {megabytes:.0f} MB", flush=True
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("callers").add_argument("--data", type=Path, required=True)
    parts.add_parser("soak")
    arguments = parser.parse_args()
    callers(arguments.data) if arguments.part == "callers" else soaked()
