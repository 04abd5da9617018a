"""The commands, and how a failure becomes one line and an exit code."""

import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import semkernel
from semkernel.cli import (
    choose,
    classify,
    distil,
    doctor,
    evaluate,
    explain,
    fit,
    serve,
    terminal,
    train,
)
from semkernel.cli.options import expanded
from semkernel.errors import USER_ERRORS

_INTERNAL_ERROR = 70  # EX_SOFTWARE

app = typer.Typer(
    help="Zero-shot classification with probabilities that you can trust.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's tables cut options' names short at 80 columns
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    classify.classify,
    explain.explain,
    choose.choose,
    fit.fit,
    evaluate.evaluate,
    distil.distil,
    train.train,
    serve.serve,
    doctor.doctor,
):
    app.command()(expanded(command))


@app.callback(invoke_without_command=True)
def _version(
    show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show:
        print(semkernel.__version__)
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. A user's mistake exits with 1 and one line, and a bug with a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal without Unicode
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.say(f"warning: {message}")
            app(
                _with_ray_address(sys.argv[1:] if arguments is None else arguments),
                prog_name="semkernel",
            )
    except USER_ERRORS as error:
        if os.environ.get("SEMKERNEL_DEBUG"):
            raise
        terminal.say(f"error: {_one_line(error)}")
        sys.exit(1)
    except Exception:
        for line in traceback.format_exc().splitlines():
            terminal.say(line)
        terminal.say("internal error: this is a bug in semkernel or a library that it uses")
        sys.exit(_INTERNAL_ERROR)


def _one_line(error: Exception) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(message.split())


def _with_ray_address(arguments: Sequence[str]) -> list[str]:
    """Writes a bare `--ray` as `--ray=local`, since Typer has no optional values."""
    result = list(arguments)
    if "--ray" in result:
        at = result.index("--ray")
        following = "".join(result[at + 1 : at + 2])
        if following not in ("auto", "local") and (":" not in following or following[0] == "-"):
            result[at] = "--ray=local"
    return result
