"""JSON Lines, JSON and plain lines."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from semkernel.files import decoding
from semkernel.files.table import MAX_CELL, Absent, ReadOptions, Row, Table

_BLOCK = 1 << 16
_UNREAD = "unreadable_line"  # the column that keeps a line which is no JSON


class Item(NamedTuple):
    value: Any
    problem: str | None = None


def read_lines(path: Path, format: str, encoding: str) -> Table:
    def rows() -> Iterator[Row]:
        n_blank = 0  # those at the end are no rows
        for line in decoding.lines(path, encoding):
            if line.strip():
                yield from (Row([""]) for _ in range(n_blank))
                yield Row([line.rstrip("\r\n")], decoding.damage(line))
            n_blank = 0 if line.strip() else n_blank + 1

    return Table(path, format, ["text"], rows, encoding=encoding)


def read_json(path: Path, format: str, encoding: str, options: ReadOptions) -> Table:
    """Either extension may hold either layout."""
    with decoding.open_text(path, encoding) as file:
        start = file.read(_BLOCK).lstrip()
    items: Callable[[Path, str], Iterator[Item]] = _line_items
    if start.startswith("["):
        items = _array_items
    elif format == "json" and not _has_several_documents(start):
        items = _document_items

    def objects() -> Iterator[Item]:
        for value, problem in items(path, encoding):
            if not isinstance(value, dict):
                value = {_UNREAD if problem else options.text_column or "text": value}
            yield Item(value, problem)

    columns = list(dict.fromkeys(key for item in objects() for key in item.value))

    def rows() -> Iterator[Row]:
        for value, problem in objects():
            yield Row([value.get(name, Absent.KEY) for name in columns], problem)

    return Table(path, format, columns, rows, encoding=encoding)


def _line_items(path: Path, encoding: str) -> Iterator[Item]:
    for line in filter(str.strip, decoding.lines(path, encoding)):
        try:
            yield Item(json.loads(line.lstrip("\ufeff")), decoding.damage(line))
        except (ValueError, RecursionError):
            yield Item(line.rstrip("\r\n"), "not JSON")


def _array_items(path: Path, encoding: str) -> Iterator[Item]:
    """One element at a time, where `json.load` would hold them all.

    Not ijson, which refuses a whole file for one NaN, as `json.dump` writes a missing value, or
    for one byte that does not decode.
    """
    decoder, count = json.JSONDecoder(), 0
    with decoding.open_text(path, encoding) as file:
        buffer = file.read(_BLOCK).lstrip()[1:]
        while not (buffer := buffer.lstrip()).startswith("]"):
            try:
                value, end = decoder.raw_decode(buffer)
                rest = buffer[end:].lstrip()
                if not rest.startswith((",", "]")):
                    raise ValueError("expected a comma")
            except (ValueError, RecursionError) as error:
                more = file.read(max(_BLOCK, len(buffer)))
                if not more or len(buffer) > 16 * MAX_CELL:
                    cause = getattr(error, "msg", error)
                    raise ValueError(f"element {count + 1} is not valid JSON: {cause}") from None
                buffer += more
                continue
            yield Item(value, decoding.damage(buffer[:end]))
            buffer, count = rest.removeprefix(","), count + 1
        if (buffer[1:] + file.read(_BLOCK)).strip():
            raise ValueError("more follows its JSON array; each line should be an object")


def _document_items(path: Path, encoding: str) -> Iterator[Item]:
    """An object that wraps the rows, such as {"data": [...]}, or that is the only row."""
    with decoding.open_text(path, encoding) as file:
        try:
            document = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"it is not valid JSON ({error}); for JSON Lines set --format jsonl"
            ) from None
    values = document.values() if isinstance(document, dict) else ()
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1 or (not lists and not any(isinstance(value, str) for value in values)):
        raise ValueError("its JSON should be one list of objects, such as orient='records' gives")
    return map(Item, lists[0] if lists else [document])


def _has_several_documents(start: str) -> bool:
    try:
        return bool(start[json.JSONDecoder().raw_decode(start)[1] :].strip())
    except ValueError:
        return False
