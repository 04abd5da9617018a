"""A user's mistake is one line, and a fault of ours is never passed off as one."""

import pytest
import typer.main

from semkernel.cli.app import app
from tests.samples import EXAMPLE_FILE

TASK = [EXAMPLE_FILE, "-l", "a,b", "-m", "no/such/folder"]


@pytest.mark.parametrize(
    "place",
    [
        "semkernel.files.grid.find_header",
        "semkernel.scoring.labels._key",
        "semkernel.models.loading.load_model",
    ],
)
def test_an_internal_error_is_called_one(cli, monkeypatch, place):
    monkeypatch.setattr(place, lambda *_: int("ours"))
    said = cli("classify", *TASK, code=70).err
    assert "Traceback" in said
    assert said.splitlines()[-1].startswith("internal error: this is a bug")


@pytest.mark.parametrize(
    "arguments",
    [
        ["classify", *TASK],
        ["classify", *TASK, "--tau", "2"],
        ["classify", *TASK, "--backend", "abacus"],
        ["classify", *TASK, "--method", "guess"],
        ["classify", *TASK, "--device", "abacus"],
        ["classify", *TASK, "--encoding", "utf-32"],
        ["classify", *TASK, "--encoding", "hex"],
        ["classify", *TASK, "--server", "http://127.0.0.1:port"],
        ["explain", "Hi", "-l", "a" * 200_000],
        ["fit", *TASK, "-o", "c.json", "--class-shares", "a=1,c=2"],
        ["train", EXAMPLE_FILE, "-o", "model", "--calibration", "magic"],
        ["classify", *TASK, "--server", "http://127.0.0.1:99999"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments[-2:]))[:30],
)
def test_a_mistake_is_one_line(cli, arguments):
    said = cli(*arguments, code=1).err
    assert "Traceback" not in said
    assert said.splitlines()[-1].startswith("error: ")


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_is_whole_at_80_columns(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli(name, "--help").out
    assert max(map(len, shown.splitlines())) <= 80
    assert "…" not in shown
    for parameter in typer.main.get_command(app).commands[name].params:
        assert all(flag in shown for flag in parameter.opts)
