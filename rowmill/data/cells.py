"""A column's cells, between Arrow and Python."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowmill._util import jsontext
from rowmill.data.schema import JSON, in_microseconds, is_list, leaves, with_leaves

_PLAIN = (pa.string(), pa.large_string(), pa.bool_())


def to_python(cells: pa.ChunkedArray) -> list[Any]:
    """JSON cells are decoded and maps become dicts. A time that Python cannot hold becomes text."""
    kind = cells.type
    if kind in _PLAIN or (not cells.null_count and (pa.types.is_integer(kind) or kind == pa.float64())):
        return cells.to_numpy().tolist()  # Much faster than to_pylist.
    inner = leaves(kind)
    if pa.time64("ns") in inner:
        cells = cells.cast(_times_as_text(kind))
    try:
        values = cells.to_pylist(maps_as_pydicts="strict") if "map<" in str(kind) else cells.to_pylist()
    except (KeyError, TypeError):  # A map whose keys repeat or cannot be a dict's stays a list of pairs.
        values = cells.to_pylist()
    except (OverflowError, ValueError):
        return [_one_by_one(cells.slice(index, 1)) for index in range(len(cells))]
    return [_decoded(value, kind) for value in values] if any(map(_is_json, inner)) else values


def to_arrow(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == JSON:
        texts = [None if value is None else jsontext.dumps(value) for value in values]
        return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))
    return pa.array(values, kind)


def as_texts(values: list[Any]) -> pa.Array:
    """As JSON spells them, without the quotes around a string or a date."""
    texts = [value if value is None or type(value) is str else _text(value) for value in values]
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:
        return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string())


def conform(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    """The same values under the type that their column has across all partitions."""
    if cells.type == kind:
        return cells
    if pa.types.is_null(cells.type):
        return pa.nulls(len(cells), kind)
    if kind == JSON or (kind.num_fields and in_microseconds(cells.type) != kind):
        return to_arrow(to_python(cells), kind)
    return cells.cast(kind)


def no_rows(schema: pa.Schema) -> pa.Table:
    """Arrow's own `empty_table` fails on JSON inside a list or a struct."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def in_one_piece(cells: pa.ChunkedArray) -> pa.Array:
    return cells.combine_chunks() if cells.num_chunks else pa.nulls(0, cells.type)


def take(cells: pa.ChunkedArray, positions: NDArray[np.int64]) -> pa.ChunkedArray:
    try:
        return cells.take(positions)
    except pa.ArrowNotImplementedError:  # As for string views.
        rows = [chunk for position in positions.tolist() for chunk in cells.slice(position, 1).chunks]
        return pa.chunked_array([pa.concat_arrays(rows)] if rows else [], cells.type)


def _text(value: Any) -> str:
    if type(value) is int or isinstance(value, Decimal):
        return f"{Decimal(value):f}"
    text = jsontext.dumps(value).decode()
    return jsontext.loads(text) if text.startswith('"') else text


def _one_by_one(cell: pa.ChunkedArray) -> Any:
    try:
        return cell.to_pylist()[0]
    except (OverflowError, ValueError):
        text = cell.cast(_times_as_text(cell.type)).to_pylist()[0]
        # Past the year 32767 Arrow has no spelling either.
        return cell[0].value if isinstance(text, str) and text.startswith("<") else text


def _is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if _is_json(kind):
        try:
            return jsontext.loads(value)
        except ValueError:  # Nothing makes a Parquet file's JSON column hold JSON.
            return value
    if is_list(kind):
        return [_decoded(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return value


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    return with_leaves(kind, lambda leaf: pa.string() if pa.types.is_temporal(leaf) else leaf)
