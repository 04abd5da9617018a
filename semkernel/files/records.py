"""JSON Lines, JSON and plain lines."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from semkernel.errors import InputError
from semkernel.files import decoding, grid
from semkernel.files.table import (
    MAX_CELL,
    MAX_COLUMNS,
    Absent,
    Numeral,
    ReadOptions,
    Row,
    Table,
    as_json,
    chosen,
    distinct_names,
)
from semkernel.scoring.labels import fold

Items = Iterator[tuple[Any, str | None]]  # each value, and why it is unreadable if it is

MAX_OBJECT_MB = 100
_BLOCK = 1 << 16
_UNREAD = "unreadable_line"  # the column that keeps a line which is no JSON
_NEXT_DOCUMENT = re.compile(r'[}"]\s*[\r\n][{"]')  # with no comma between them
_WRAPPERS = ("data", "items", "records", "results", "rows")


def read_lines(path: Path, encoding: str) -> Table:
    def rows() -> Iterator[Row]:
        n_blank = 0  # those at the end are no rows
        for line in decoding.lines(path, encoding):
            if line.strip():
                yield from (Row([""]) for _ in range(n_blank))
                yield Row([line.rstrip("\r\n")], decoding.damage(line))
            n_blank = 0 if line.strip() else n_blank + 1

    return Table(path, "txt", ["text"], rows)


def read_json(path: Path, stated: str | None, encoding: str, options: ReadOptions) -> Table:
    """Reads JSON or JSON Lines, going by the content, as either extension may hold either."""
    with decoding.open_text(path, encoding) as file:
        start = file.read(2 * MAX_CELL).lstrip()
    format = stated or ("jsonl" if start.startswith('{"') else "json")
    items: Callable[[], Items] = partial(_line_items, path, encoding)
    notes: list[str] = []
    if start.startswith("["):
        items = partial(_array_items, path, encoding)
    elif start and stated != "jsonl" and not _NEXT_DOCUMENT.search(start):
        values, notes = _unwrapped(path, encoding, options)
        items = partial(zip, values, [decoding.damage(as_json(v, depth=-1)) for v in values])

    def lists() -> Iterator[Row]:
        for value, problem in items():
            yield Row(value, problem) if isinstance(value, list) else Row([value], "not a list")

    if any(isinstance(value, list) for value, _ in islice(items(), 1)):
        return grid.read(path, format, lambda: enumerate(lists(), 1), options)

    def objects() -> Items:
        for value, problem in items():
            key = _UNREAD if problem else (options.text_names or ["text"])[0]
            yield value if isinstance(value, dict) else {key: value}, problem

    columns: dict[str, None] = {}
    for value, _ in objects():
        columns |= dict.fromkeys(value)
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"its objects have over {MAX_COLUMNS:,} different keys")

    def rows() -> Iterator[Row]:
        for value, problem in objects():
            yield Row([value.get(name, Absent.KEY) for name in columns], problem)

    return Table(path, format, list(columns), rows, notes)


def _number(text: str) -> float | Numeral:
    """Parses a JSON fraction, and keeps it as text if a float would change it."""
    if repr(value := float(text)) == text:
        return value
    held = map(Decimal, (repr(value), f"{value:.17g}"))  # as Python writes it, and as C does
    return value if Decimal(text, Context(traps=[])) in held else Numeral(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object. A key that is repeated is renamed, and so keeps each of its values."""
    return dict(zip(distinct_names(k for k, _ in pairs), (v for _, v in pairs), strict=True))


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def _line_items(path: Path, encoding: str) -> Items:
    for line in filter(str.strip, decoding.lines(path, encoding)):
        try:
            yield _DECODER.decode(line.lstrip("\ufeff")), decoding.damage(line)
        except ValueError:
            yield line.rstrip("\r\n"), "not JSON"


def _array_items(path: Path, encoding: str) -> Items:
    """Yields a JSON array's elements one at a time, where `json.load` would hold them all.

    Not ijson, which refuses a whole file for one NaN, as `json.dump` writes a missing value, or
    for one byte that does not decode.
    """
    with decoding.open_text(path, encoding) as file:
        buffer, count = file.read(_BLOCK).lstrip()[1:], 0
        while not (buffer := buffer.lstrip()).startswith("]"):
            try:
                value, end = _DECODER.raw_decode(buffer)
                rest = buffer[end:].lstrip()
                if not rest.startswith((",", "]")):
                    raise ValueError("expected a comma")
            except ValueError as error:
                more = file.read(max(_BLOCK, len(buffer)))
                if not more or len(buffer) > 16 * MAX_CELL:
                    cause = getattr(error, "msg", error)
                    raise InputError(f"element {count + 1} is not valid JSON: {cause}") from None
                buffer += more
                continue
            yield value, decoding.damage(buffer[:end])
            buffer, count = rest.removeprefix(","), count + 1
        if (buffer[1:] + file.read(_BLOCK)).strip():
            raise InputError("more follows its JSON array; each line should be an object")


def _unwrapped(path: Path, encoding: str, options: ReadOptions) -> tuple[list[Any], list[str]]:
    """The rows that an object wraps, as in {"data": [...]}, or else itself; and what to say."""
    if path.stat().st_size > MAX_OBJECT_MB * 10**6:  # it is held in memory whole
        raise InputError(f"one JSON object may have {MAX_OBJECT_MB} MB; use a list or JSON Lines")
    with decoding.open_text(path, encoding) as file:
        try:
            document = _DECODER.decode(file.read())
        except ValueError as error:
            raise InputError(
                f"it is not valid JSON ({error}); for JSON Lines set --format jsonl"
            ) from None
    fields = document if isinstance(document, dict) else {}
    strings = [key for key, value in fields.items() if isinstance(value, str)]
    own = [key for key in strings if options.names_the_text([key])]
    wrappers = [k for k in _WRAPPERS if isinstance(fields.get(k), (list, dict)) and fields[k]]
    lists = [k for k, v in fields.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    # Beside a list, "message" or "comment" may be about the file, where "text" is not.
    if not any(key in wrappers and options.names_the_text(fields[key][0]) for key in lists):
        if (own and options.text_names) or "text" in map(fold, own):
            return [document], []
        if own and (inner := wrappers or lists):
            raise InputError(
                f"its text may be {own[0]!r} or within {inner[0]!r}; set --text-column"
            )
        if strings and not lists:
            return [document], []
    if len(lists) != 1:
        raise InputError("its JSON should be one list of objects, such as orient='records' gives")
    others = [key for key in document if key != lists[0]]
    return document[lists[0]], [f"rows from {chosen(lists, others)}"]
