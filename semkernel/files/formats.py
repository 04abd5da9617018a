"""Opening a file, or standard input, in any of the formats."""

import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from semkernel._utils import extras
from semkernel.errors import InputError
from semkernel.files import decoding, delimited, records
from semkernel.files.table import MAX_DEPTH, ReadOptions, Table

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "txt")
_OTHER_EXTENSIONS = {"ndjson": "jsonl", "pq": "parquet", "xlsm": "xlsx", "tab": "tsv"}
_SIGNATURES = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}
_UNSUPPORTED = {b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file", b"\x1f\x8b": "compressed"}
_JSON_OPENING = re.compile(r'[\[{][\[{\s]*("|$)')
_TOO_DEEP = f"its lists and objects are nested over {MAX_DEPTH} deep; flatten them"


def format_of(path: Path) -> str | None:
    extension = path.suffix.lower().removeprefix(".")
    return extension if extension in FORMATS else _OTHER_EXTENSIONS.get(extension)


@contextlib.contextmanager
def open_table(path: Path, options: ReadOptions) -> Iterator[Table]:
    """Opens a file as a table, and checks all of its rows.

    `-` is standard input. It is copied to disk, like any pipe, since it is read twice.
    """
    is_stdin, format = str(path) == "-", options.format or format_of(path)
    name = "standard input" if is_stdin else str(path)
    # A folder, since Windows cannot open a temporary file that is open.
    with tempfile.TemporaryDirectory(prefix="semkernel-", ignore_cleanup_errors=True) as scratch:
        if is_stdin or not path.is_file():
            source = contextlib.nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb")
            with source as pipe, (path := Path(scratch, "input")).open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        try:
            table = _read(path, format, options, Path(scratch))
            if not table.columns:
                raise InputError("it is empty")
            table.survey()
        except (InputError, UnicodeError, RecursionError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else error
            raise InputError(f"cannot read {name}: {cause}") from error
        table.name = name
        yield table


def _read(path: Path, format: str | None, options: ReadOptions, scratch: Path) -> Table:
    with path.open("rb") as file:
        signature = file.read(4)
    for start, kind in _UNSUPPORTED.items():
        if signature.startswith(start):
            raise InputError(f"it is {kind}; save it as plain CSV or xlsx")
    format = _SIGNATURES.get(signature, format)
    if format == "parquet":
        extras.require("parquet", "Parquet")
        from semkernel.files import parquet

        return parquet.read(path)
    if format == "xlsx":
        from semkernel.files import xlsx

        return xlsx.read(path, options, scratch / "rows")
    encoding = decoding.choose_encoding(path, options.encoding)
    is_open = format is None or (format == "txt" and options.format is None)
    match found := _guess(path, format, encoding, options) if is_open else format:
        case "csv" | "tsv":
            table = delimited.read(path, found, encoding, options)
        case "json" | "jsonl":
            table = records.read_json(path, format, encoding, options)
        case "txt":
            table = records.read_lines(path, encoding)
        case _:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, got {format!r}")
    table.encoding, table.has_byte_order_mark = encoding, decoding.has_byte_order_mark(path)
    return table


def _guess(path: Path, stated: str | None, encoding: str, options: ReadOptions) -> str:
    """Guesses the format: plain lines, unless they begin like JSON or with a header.

    A .txt file is looked at too, since Excel saves tables so.
    """
    first = next(filter(str.strip, decoding.lines(path, encoding)), "").strip()
    if stated is None and _JSON_OPENING.match(first):
        return "json"
    names_a_column = any(name != "text" for name in options.text_names)
    if options.delimiter or options.header_row is not None or names_a_column:
        return "csv"
    if stated is None and options.names_the_text([first.strip('"')]):
        return "csv"
    return delimited.format_by_header(path, encoding, options) or "txt"
