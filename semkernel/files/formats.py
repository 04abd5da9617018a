"""Opening a file, or standard input, in any of the formats."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from semkernel._utils import extras
from semkernel.files import decoding, delimited, records
from semkernel.files.table import ReadOptions, Table

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "txt")
_OTHER_EXTENSIONS = {"ndjson": "jsonl", "pq": "parquet", "xlsm": "xlsx", "tab": "tsv"}
_SIGNATURES = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}
_UNSUPPORTED = {b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file", b"\x1f\x8b": "compressed"}


def format_of(path: Path) -> str | None:
    extension = path.suffix.lower().removeprefix(".")
    return extension if extension in FORMATS else _OTHER_EXTENSIONS.get(extension)


@contextlib.contextmanager
def open_table(path: Path, options: ReadOptions) -> Iterator[Table]:
    """`-` is standard input. It is copied to disk, like any pipe, since it is read twice."""
    is_stdin = str(path) == "-"
    with contextlib.ExitStack() as stack:
        name, format = (
            "standard input" if is_stdin else str(path),
            options.format or format_of(path),
        )
        if is_stdin or not path.is_file():
            source = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="semkernel-"))
            shutil.copyfileobj(source, copy)
            copy.flush()
            path = Path(copy.name)
        try:
            table = _read(path, format, options)
            table.survey()
        except ValueError as error:
            raise ValueError(f"cannot read {name}: {error}") from error
        table.name = name
        yield table


def _read(path: Path, format: str | None, options: ReadOptions) -> Table:
    with path.open("rb") as file:
        signature = file.read(4)
    for start, kind in _UNSUPPORTED.items():
        if signature.startswith(start):
            raise ValueError(f"it is {kind}; save it as plain CSV or xlsx")
    format = _SIGNATURES.get(signature, format)
    if format == "parquet":
        extras.require("parquet", "Parquet")
        from semkernel.files import parquet

        table = parquet.read(path, format, options)
    elif format == "xlsx":
        from semkernel.files import xlsx

        table = xlsx.read(path, format, options)
    else:
        table = _read_text(path, format, options)
    if not table.columns:
        raise ValueError("it is empty")
    return table


def _read_text(path: Path, format: str | None, options: ReadOptions) -> Table:
    encoding = decoding.choose_encoding(path, options.encoding)
    if format is None or (format == "txt" and options.format is None):
        format = _guess(path, format, encoding, options)
    match format:
        case "csv" | "tsv":
            return delimited.read(path, format, encoding, options)
        case "json" | "jsonl":
            return records.read_json(path, format, encoding, options)
        case "txt":
            return records.read_lines(path, format, encoding)
    raise ValueError(f"--format must be one of {', '.join(FORMATS)}, got {format!r}")


def _guess(path: Path, stated: str | None, encoding: str, options: ReadOptions) -> str:
    """Plain lines, unless they begin like JSON or with a header. Excel saves tables as .txt."""
    first = next(filter(str.strip, decoding.lines(path, encoding)), "").strip()
    opening = "".join(first.split())[:2]
    if stated is None and opening in ("[", "{", "[{", '["', '{"'):
        return "jsonl" if opening == '{"' else "json"
    if (
        options.delimiter
        or options.header_row is not None
        or options.text_column not in (None, "text")
    ):
        return "csv"
    for delimiter in "\t" if stated else "\t,;":
        cells = [cell.strip('"') for cell in first.split(delimiter)]
        if options.names_the_text(cells) and (len(cells) > 1 or not stated):
            return "tsv" if delimiter == "\t" and len(cells) > 1 else "csv"
    return "txt"
