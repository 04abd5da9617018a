"""Checking where a command is to write, and telling what was changed in writing."""

import os
from collections.abc import Iterable
from pathlib import Path

from semkernel.cli import terminal
from semkernel.errors import InputError


def check_output(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuses an output that is an input, cannot be written, or exists without `overwrite`."""
    if output.exists():
        if any(_is_same_file(output, path) for path in inputs):
            raise InputError(f"{output} is also an input; write to another file")
        if not output.is_file():
            raise InputError(f"{output} is not an ordinary file")
        if not overwrite:
            raise InputError(f"{output} exists; --overwrite replaces it")
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {output.parent} to write {output.name} in")
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"the folder {output.parent} is not writable")


def tell_of_escapes(n_cells: int) -> None:
    if n_cells:
        terminal.say(
            f"{n_cells:,} cells got a leading apostrophe, or a spreadsheet would run them as "
            "formulas; --keep-formulas leaves them as they are"
        )


def _is_same_file(output: Path, source: Path) -> bool:
    try:
        return os.path.samestat(output.stat(), os.fstat(0) if str(source) == "-" else source.stat())
    except OSError:
        return False
