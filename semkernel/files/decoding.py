"""From a file's bytes to its lines."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from semkernel.errors import InputError
from semkernel.files.table import MAX_CELL

UTF_8 = "utf-8-sig"  # reads a file with a byte-order mark or without

# Bytes. Few, since one damaged row in the sample makes a UTF-8 file pass for Windows-1252.
_BLOCK = 2048
_MAX_LINE = 16 * MAX_CELL
_DOCUMENTED = ("ascii", "utf-8", UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_UNDECODED = re.compile("[\udc80-\udcff]")


def choose_encoding(path: Path, given: str | None) -> str:
    """The encoding that was given, or else the one of `_DOCUMENTED` that fits the file."""
    name = given or _detect(path)
    try:
        "".encode(name)  # "hex" is a codec too, but not for text
        return UTF_8 if codecs.lookup(name).name in ("utf-8", UTF_8) else name
    except LookupError:
        raise InputError(f"--encoding {given} is not known") from None


def _detect(path: Path) -> str:
    import chardet  # `--help` need not wait for it

    with path.open("rb") as file:  # plain ASCII tells nothing, so the sample is what comes after
        blocks = iter(lambda: file.read(_BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        sample += next(blocks, b"")  # the block may have ended inside that character
    found = chardet.detect(sample, include_encodings=_DOCUMENTED, no_match_encoding="utf-8")
    # ASCII is UTF-8. None is for a text that begins like a binary file, as "BMW" like a bitmap.
    return UTF_8 if (name := found["encoding"]) is None or name == "ascii" else name


def open_text(path: Path, encoding: str) -> TextIO:
    return path.open(encoding=encoding, errors="surrogateescape", newline="")


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise InputError(f"a line is too long: a cell may have {MAX_CELL:,} characters")
            yield line


def damage(text: str) -> str | None:
    return "bytes of another encoding" if _UNDECODED.search(text) else None
