import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from semkernel._utils import journal
from semkernel.cli.options import ClassifierOptions
from semkernel.cli.setup import Setup
from semkernel.files import writing
from tests.cli.test_classify import PROGRAM, TASK
from tests.samples import TEXTS, read_csv, write_csv

pytestmark = pytest.mark.hub
ONE_PROMPT = [*TASK, "--method", "semantic"]
COMMAND = ["classify", "in.csv", *ONE_PROMPT, "-o", "out.csv", "--batch-size", "1"]


@pytest.fixture
def unbroken(cli):
    write_csv(Path("in.csv"), [["id", "text"], *enumerate(TEXTS[:30])])
    cli("classify", "in.csv", *ONE_PROMPT, "-o", "unbroken.csv")
    return read_csv(Path("unbroken.csv"))


def interrupt(how):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # background jobs inherit it as ignored
        if how == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))

    # Under the size limit, bytecode would be cached cut short.
    options = {"preexec_fn": prepare, "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}
    process = subprocess.Popen([*PROGRAM, *COMMAND], stderr=subprocess.PIPE, text=True, **options)
    partial = Path("out.csv.partial")
    while how != "full disk" and not (partial.exists() and partial.read_text().count("\n") > 8):
        assert process.poll() is None
        time.sleep(0.01)
    if how != "full disk":
        process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
    errors = process.communicate()[1]
    assert process.returncode != 0
    assert "Traceback" not in errors
    assert "--resume" in errors or how == "kill"


def assert_finished(unbroken):
    rows = read_csv(Path("out.csv"))
    assert [row["id"] for row in rows] == [row["id"] for row in unbroken]
    found, expected = ([float(row["p_joy"]) for row in each] for each in (rows, unbroken))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert sorted(os.listdir()) == ["in.csv", "out.csv", "unbroken.csv"]


@pytest.mark.parametrize("how", ["Ctrl-C", "kill", "full disk"])
def test_no_row_is_lost_or_doubled(cli, unbroken, how):
    interrupt(how)
    assert not Path("out.csv").exists()
    assert "--resume goes on" in cli(*COMMAND, code=1).err
    assert "changed: tau" in cli(*COMMAND, "--resume", "--tau", "0.5", code=1).err
    original = Path("in.csv").read_bytes()
    Path("in.csv").write_bytes(original.replace(b"I am", b"I AM", 1))
    assert "changed: input" in cli(*COMMAND, "--resume", code=1).err
    Path("in.csv").write_bytes(original)

    assert "Resuming after" in cli(*COMMAND[:-2], "--resume").err
    assert_finished(unbroken)


def test_a_failure_while_writing_the_output_costs_no_second_pass(cli, unbroken, monkeypatch):
    def full_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writing, "write", full_disk)
        assert "out.csv: No space left" in cli(*COMMAND[:-2], code=1).err
    assert "Loading" not in cli(*COMMAND, "--resume").err
    assert_finished(unbroken)


def test_an_interrupt_in_the_first_append_keeps_its_rows(tmp_path, monkeypatch):
    def interrupted_run():
        with journal.open_journal(tmp_path / "out.csv", {}, resume=False, overwrite=False) as kept:
            monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(0, None))
            kept.append([["joy"]])

    with pytest.raises(KeyboardInterrupt):
        interrupted_run()
    with journal.open_journal(tmp_path / "out.csv", {}, resume=True, overwrite=False) as kept:
        assert list(kept.records()) == [["joy"]]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "tokenizer.json"])
def test_every_file_of_a_model_is_among_a_runs_settings(name, tmp_path):
    (tmp_path / name).write_bytes(b"old")
    settings = Setup(ClassifierOptions(model=str(tmp_path))).settings
    before = settings()
    (tmp_path / "out.csv.partial").touch()
    assert settings() == before
    (tmp_path / name).write_bytes(b"newer")
    assert settings() != before


def test_two_runs_cannot_share_an_output(cli):
    write_csv(Path("in.csv"), [["text"], ["Hi"]])
    with journal.open_journal(Path("out.csv"), {}, resume=False, overwrite=False):
        assert "another process" in cli(*COMMAND, "--resume", code=1).err
