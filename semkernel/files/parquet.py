"""Reading and writing Parquet."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from semkernel._utils.iteration import chunks
from semkernel.errors import InputError
from semkernel.files.table import Absent, Row, Table, as_text, distinct_names, reporting_damage
from semkernel.scoring.labels import plain

_BATCH_ROWS = 4096
_DAMAGE = pa.ArrowException, OSError, UnicodeError
_ARROW_TYPES = {  # narrowest first
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime.datetime: pa.timestamp("us"),
    str: pa.string(),
}


def read(path: Path) -> Table:
    def rows() -> Iterator[Row]:
        with reporting_damage("Parquet file", _DAMAGE):
            for batch in _batches(path):
                yield from map(Row, map(list, zip(*map(_values, batch.columns), strict=True)))

    with reporting_damage("Parquet file", _DAMAGE):
        return Table(path, "parquet", pq.read_schema(path).names, rows)


def write(file: BinaryIO, table: Table, added: dict[str, type], rows: Iterator[list[Any]]) -> None:
    new_fields = [pa.field(name, _ARROW_TYPES[kind]) for name, kind in added.items()]
    if table.format == "parquet":  # its own arrays are passed on, whatever their types
        source = pq.read_schema(table.path)
        schema, n_old = pa.schema([*source, *new_fields], source.metadata), len(source)
        parts = (
            old.columns + as_arrays([r[n_old:] for r in islice(rows, len(old))], added.values())
            for old in _batches(table.path)
        )
    else:
        kinds = _column_types(table)
        old_fields = zip(distinct_names(table.columns), map(_ARROW_TYPES.get, kinds), strict=True)
        schema = pa.schema([*old_fields, *new_fields])
        parts = (as_arrays(part, [*kinds, *added.values()]) for part in chunks(rows, _BATCH_ROWS))
    with pq.ParquetWriter(file, schema) as writer:
        for arrays in parts:
            writer.write_batch(pa.record_batch(arrays, schema))


def as_arrays(rows: Sequence[list[Any]], kinds: Iterable[type]) -> list[Any]:
    def typed(cell: Any, kind: type) -> Any:
        if cell is None or cell is Absent.KEY:
            return None
        return as_text(cell).encode(errors="backslashreplace") if kind is str else cell

    return [
        pa.array([typed(row[i], kind) for row in rows], _ARROW_TYPES[kind])
        for i, kind in enumerate(kinds)
    ]


def _batches(path: Path) -> Iterator[Any]:
    with pq.ParquetFile(
        path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    ) as file:
        n_rows = 0
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            n_rows += len(batch)
            yield batch
        if n_rows != file.metadata.num_rows:
            raise InputError(f"it has {n_rows:,} of its {file.metadata.num_rows:,} rows")


def _values(array: Any) -> list[Any]:
    if re.search(r"\b(half)?float\b", str(array.type)):
        return list(map(_as_printed, array))
    try:
        values: list[Any] = array.to_pylist()
    except (ValueError, OverflowError):  # times finer or later than Python's
        values = array.cast(pa.string()).to_pylist()
    return values


def _as_printed(cell: Any) -> Any:
    """Keeps a float32's 0.1 from becoming 0.10000000149, within lists and structs too."""
    if cell.is_valid and isinstance(cell, pa.StructScalar):
        return {name: _as_printed(value) for name, value in cell.items()}
    if cell.is_valid and isinstance(cell, pa.ListScalar) and not isinstance(cell, pa.MapScalar):
        return list(map(_as_printed, cell))
    return plain(cell)


def _column_types(table: Table) -> list[type]:
    """Finds for each column the narrowest type that holds every cell exactly, or else text."""
    fitting = [list(_ARROW_TYPES) for _ in table.columns]
    for row in table.rows():
        for at, cell in enumerate(row.cells):
            if cell is not None and cell is not Absent.KEY:
                fitting[at] = [kind for kind in fitting[at] if _holds(kind, cell)]
    return [kinds[0] if len(kinds) < len(_ARROW_TYPES) else str for kinds in fitting]


def _holds(kind: type, cell: Any) -> bool:
    if type(cell) is int and kind in (int, float):
        return -(2**63) <= cell < 2**63 if kind is int else abs(cell) <= 2**53
    return kind in (type(cell), str)
