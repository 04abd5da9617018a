"""Parquet."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from semkernel._utils.iteration import chunks
from semkernel.files.table import Absent, ReadOptions, Row, Table, as_text, distinct_names

_BATCH_ROWS = 4096
_ARROW_TYPES = {
    str: pa.string(),
    float: pa.float64(),
    int: pa.int64(),
    bool: pa.bool_(),
    datetime.datetime: pa.timestamp("us"),
}


def read(path: Path, format: str, options: ReadOptions) -> Table:
    def rows() -> Iterator[Row]:
        for batch in _batches(path):
            yield from (
                Row(list(cells)) for cells in zip(*map(_values, batch.columns), strict=True)
            )

    return Table(path, format, pq.read_schema(path).names, rows)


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
        kinds = [_common_type(seen) for seen in table.types]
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
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _values(array: Any) -> list[Any]:
    try:
        values: list[Any] = array.to_pylist()
    except (ValueError, OverflowError):  # times finer or later than Python's
        values = array.cast(pa.string()).to_pylist()
    return values


def _common_type(seen: set[type]) -> type:
    """A column of mixed types becomes text."""
    kinds = seen - {type(None), Absent}
    if kinds == {int, float}:
        return float
    return kinds.pop() if len(kinds) == 1 and kinds <= _ARROW_TYPES.keys() else str
