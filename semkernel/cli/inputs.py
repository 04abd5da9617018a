"""Opening a command's files. An encoding other than UTF-8 may be a wrong guess, so it is said."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from semkernel.cli import terminal
from semkernel.files import decoding, formats
from semkernel.files.table import ReadOptions, Table


@contextlib.contextmanager
def open_table(path: Path, options: ReadOptions) -> Iterator[Table]:
    with formats.open_table(path, options) as table:
        _say_encoding(table.name, table.encoding)
        yield table


def read_lines(path: Path) -> list[str]:
    encoding = decoding.choose_encoding(path, None)
    _say_encoding(str(path), encoding)
    return list(decoding.lines(path, encoding))


def _say_encoding(name: str, encoding: str | None) -> None:
    if encoding not in (None, decoding.UTF_8):
        terminal.say(f"Reading {name} as {encoding}")
