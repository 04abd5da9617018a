"""Every example in the manual runs, page by page, in an empty folder."""

import contextlib
import doctest
import json
import re
import shlex
import subprocess
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.serving.process import served
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import ROOT, SMOL, T5
from tests.models.conftest import key, llama_server  # noqa: F401

MANUAL = sorted(ROOT.glob("docs/*.md"))  # test_readme.py and test_install.py run the README's
SUBSTITUTES = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": SMOL,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": SMOL,
    "google/flan-t5-base": T5,
    "num_gpus=1": "num_cpus=0.5",
    "max_size=8": "max_size=1",
    "--ray auto": "--ray",
    "semkernel evaluate ": "semkernel evaluate --resamples 10 ",
    " --port 8000": "",
    'texts, "student")': 'texts, "student", epochs=1)',
    # The tutorial, in small.
    "log.csv 200000": "log.csv 200",
    "-n 20 ": "-n 2 ",
    "-n 50 ": "-n 12 --sample 12 ",
    "-n 400 --seed 2": "-n 24 --seed 2",
    "-n 400 --seed 3": "-n 60 --seed 3",
    "--max-error 0.05 -o": "--max-error 0.7 -o",
    "distil log.csv": "distil log.csv --sample 10 --epochs 4",
}
URL = "http://localhost:8000"


def substituted(path, substitutes):
    text = path.read_text()
    for written, used in substitutes.items():
        text = text.replace(written, used)
    return text


def examples(page, substitutes=SUBSTITUTES):
    text = substituted(page, substitutes)
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(examples, MANUAL)), ids=lambda page: page.name)
def test_examples_run(page, cli, request, monkeypatch):  # noqa: F811
    monkeypatch.setattr("semkernel.cli.setup.DEFAULT_MODEL", T5)
    Path("examples").symlink_to(ROOT / "examples")
    url, names, surroundings = URL, {}, contextlib.ExitStack()
    if page.name in ("fitting.md", "tutorial.md"):  # the smaller model is too weak for the task
        warnings.filterwarnings("ignore", "the model put only|An error of at most")
    if page.name == "tutorial.md":  # its log repeats itself
        warnings.filterwarnings("ignore", "the model has learnt from")
    with surroundings:
        for language, written in examples(page):
            if "server=" in written:
                url = request.getfixturevalue("llama_server")
            if "import ray" in (code := written.replace(URL, url)):
                from semkernel.cli.ray_driver import connected

                surroundings.enter_context(connected("local"))
            if language == "python":
                exec(code, names)
                continue
            for line in code.replace("\\\n", "").splitlines():
                match shlex.split(line, comments=True):
                    case "semkernel", "serve", *options:
                        url, _ = surroundings.enter_context(served(*options))
                    case "semkernel", *arguments:
                        cli(*arguments)
                    case "python", script, *arguments:
                        monkeypatch.setattr("sys.argv", [script, *arguments])
                        exec(substituted(Path(script), SUBSTITUTES), {})
                    case "curl", *arguments:
                        reply = subprocess.check_output(["curl", "--noproxy", "*", *arguments])
                        assert json.loads(reply)["results"][0]["probabilities"]
                    case _:
                        assert line.startswith("pip install")  # test_install.py does that


@pytest.mark.hub
def test_the_worked_example_gives_what_it_shows():
    text = (ROOT / "docs/how-it-works.md").read_text().replace("```", "")
    results = doctest.DocTestRunner(verbose=False).run(
        doctest.DocTestParser().get_doctest(text, {}, "how-it-works.md", None, 0)
    )
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.mark.hub
@pytest.mark.parametrize("script", ["generate", "monitor", "pairs", "rerank"])
def test_the_example_scripts_run(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if script in ("pairs", "rerank"):  # the smaller model is too weak for the task
        warnings.filterwarnings("ignore", "the model put only")
    exec(substituted(ROOT / f"examples/{script}.py", SUBSTITUTES), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_the_benchmarks_and_files_that_are_named_exist(page):
    text = page.read_text()
    for module in re.findall(r"python -m (benchmarks[\w.]*)", text):
        assert find_spec(module), module
    for path in re.findall(r"`((?:semkernel|csrc|tests)/[\w/.-]*)`", text):
        assert (ROOT / path).exists(), path
