"""From a file's bytes to its lines."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import charset_normalizer

from semkernel.files.table import MAX_CELL

_BLOCK = 1 << 18
_MAX_LINE = 16 * MAX_CELL
_GUESSED = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_UNDECODED = re.compile("[\udc80-\udcff]")


def detect_encoding(path: Path, given: str | None) -> str:
    """Only those are guessed that can be told apart; others would be misread silently."""
    if given is not None:
        try:
            name = codecs.lookup(given).name
        except LookupError:
            raise ValueError(f"--encoding {given} is not known") from None
        return "utf-8-sig" if name == "utf-8" else name
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    # Mostly right is UTF-8 with some damaged rows. The last character may be cut by the block.
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(
        sample, len(sample) < _BLOCK
    )
    n_damaged, n_other = len(_UNDECODED.findall(text)), len(re.findall("[^\0-\x7f]", text))
    if 2 * n_damaged <= n_other and sample.count(0) * 100 <= len(sample) + 200:
        return "utf-8-sig"
    guess = charset_normalizer.from_bytes(sample, cp_isolation=_GUESSED, threshold=0.5).best()
    is_western = len(re.findall(rb"[\xc0-\xff]{3}", sample)) * 20 < n_other
    if guess is None or (guess.encoding == "cp1252" and not is_western):
        raise ValueError("it is not UTF-8, UTF-16 or Windows-1252 text; set --encoding")
    return guess.encoding


def open_text(path: Path, encoding: str) -> TextIO:
    return path.open(encoding=encoding, errors="surrogateescape", newline="")


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise ValueError(f"a line is too long: a cell may have {MAX_CELL:,} characters")
            yield line


def damage(text: str) -> str | None:
    return "bytes of another encoding" if _UNDECODED.search(text) else None
