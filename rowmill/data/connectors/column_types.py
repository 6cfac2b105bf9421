"""A table's rows under the types that a Delta table or a database has. No value is rounded or cut."""

import logging
from collections.abc import Callable

import pyarrow as pa

from rowmill.data.cells import as_texts, conform, to_python
from rowmill.data.schema import JSON, has_nanoseconds, in_microseconds
from rowmill.data.table import Table
from rowmill.errors import BadJob

log = logging.getLogger(__name__)

OwnType = Callable[[pa.DataType], pa.DataType]
"""The destination's type for a column. For a type that it lacks, that is text or JSON."""

_SAME = {pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.date32()}
_WIDER = {
    pa.null(): pa.string(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view()), pa.string()),
    **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view()), pa.binary()),
}


def common_scalar(kind: pa.DataType) -> pa.DataType | None:
    """The type that Delta Lake and PostgreSQL both have for these values, if they have one."""
    if pa.types.is_dictionary(kind):
        return common_scalar(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if 0 <= kind.scale <= kind.precision <= 38 else None
    if pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    return kind if kind in _SAME else _WIDER.get(kind)


def converted(rows: Table, own_type: OwnType) -> pa.RecordBatchReader:
    types = {field.name: own_type(field.type) for field in rows.schema}
    for name in _with_nanoseconds(rows):
        if types[name] not in (pa.string(), JSON):
            log.warning("%s has times finer than a microsecond, so it is written as text.", name)
            types[name] = pa.string()
    schema = pa.schema(types)

    def batches(piece: pa.Table) -> list[pa.RecordBatch]:
        return pa.table([_convert(piece[field.name], field.type) for field in schema], schema).to_batches()

    pieces = (batch for partition in rows.partitions() for batch in batches(partition.arrow()))
    return pa.RecordBatchReader.from_batches(schema, pieces)


def refuse_names_alike(names: list[str], place: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (earlier := seen.setdefault(name.lower(), name)) != name:
            cause = f"it cannot have both of the columns {earlier} and {name}, which differ only in case"
            raise BadJob(f"{place}: {cause}. Leave one out with select.")


def _with_nanoseconds(rows: Table) -> list[str]:
    def has_any(name: str) -> bool:
        return any(has_nanoseconds(cells) for one in rows.partitions([name]) for cells in one.arrow()[name].chunks)

    return [field.name for field in rows.schema if in_microseconds(field.type) != field.type and has_any(field.name)]


def _convert(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if cells.type == JSON and kind == pa.string():
        return cells.cast(kind)  # Its own text, in which "1" and 1 differ.
    if kind == pa.string() and common_scalar(cells.type) != kind:
        return as_texts(to_python(cells))
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    return conform(cells, kind) if kind == JSON else cells.cast(kind)
