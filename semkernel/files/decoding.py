"""From a file's bytes to its lines."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from semkernel.errors import InputError
from semkernel.files.table import MAX_CELL

UTF_8 = "utf-8-sig"  # reads a file with a byte-order mark or without
WESTERN = "cp1252"

_EXAMINED = 64 << 20  # bytes
_LEAST_CONFIDENCE = 0.005  # chardet gives a few short rows 0.01, and a page of prose 0.5
_HEAD_START = 0.005
_MAX_LINE = 16 * MAX_CELL
_UNDECODED = re.compile("[\udc80-\udcff]")


class UnclearEncoding(InputError):
    """A file's encoding cannot be detected, so the user has to name it."""


def choose_encoding(path: Path, given: str | None) -> str:
    """Gives the encoding that was named, or else the one that chardet finds."""
    name = given or _detect(path)
    try:
        "".encode(name)  # "hex" is a codec too, but not for text
        return UTF_8 if codecs.lookup(name).name in ("utf-8", UTF_8) else name
    except LookupError:
        raise InputError(f"--encoding {given} is not known") from None


def _detect(path: Path) -> str:
    import chardet  # `--help` need not wait for it

    with path.open("rb") as file:
        data = file.read(_EXAMINED + 1)
    era = chardet.EncodingEra.MODERN_WEB
    ranked = chardet.detect_all(
        data, ignore_threshold=True, encoding_era=era, max_bytes=_EXAMINED, compat_names=False
    )
    name, confidence = ranked[0]["encoding"], ranked[0]["confidence"]
    if name in ("ascii", None) and data.isascii():  # None is for many control characters
        return UTF_8
    if name and name.startswith("utf"):
        return name
    if name and confidence >= _LEAST_CONFIDENCE and not _has_utf_8(data):
        # A few accents fit several code pages about as well, and this one is by far the commonest.
        western = sum(
            each["confidence"] + _HEAD_START for each in ranked if each["encoding"] == WESTERN
        )
        if western < confidence / 3:
            return name
        readings = {data.decode(each, "replace") for each in (name, WESTERN)}
        if western > confidence / 1.5 or len(readings) == 1:
            return WESTERN
    raise UnclearEncoding(
        "its encoding is unclear, or some of its bytes are damaged; set --encoding, "
        f"such as utf-8 or {WESTERN}"
    )


def _has_utf_8(data: bytes) -> bool:
    """Whether some line or string is UTF-8 beyond ASCII, which any code page would garble.

    chardet's confidence does not show this: for English with one bad byte it can be 0.7.
    """
    parts = re.split('[\r\n"]', data.decode(errors="replace"))
    return any(not part.isascii() and "\ufffd" not in part for part in parts)


def has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def open_text(path: Path, encoding: str) -> TextIO:
    return path.open(encoding=encoding, errors="surrogateescape", newline="")


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise InputError(f"a line has over {_MAX_LINE:,} characters")
            yield line


def damage(text: str) -> str | None:
    """Names the problem, if a text holds bytes that did not decode."""
    return "bytes of another encoding" if _UNDECODED.search(text) else None
