"""JSON Lines. A row that came as JSON is written as it came, with the added columns after its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import jsontext
from rowmill.data.cells import to_python
from rowmill.data.partition import Partition, as_records
from rowmill.data.schema import JSON, is_list, leaves
from rowmill.job.formats import OutputOptions

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY


def write(partitions: Iterable[Partition], schema: pa.Schema, path: Path, options: OutputOptions) -> int:
    with path.open("wb") as file:
        for partition in partitions:
            data = b"".join(_lines(partition))
            if not data.isascii():
                # str.splitlines and some editors end a line at these, which JSON allows only within a string.
                for character in "\u2028\u2029\x85":
                    data = data.replace(character.encode(), b"\\u%04x" % ord(character))
            file.write(data)
    return 0


def _lines(partition: Partition) -> list[bytes]:
    if partition.written is None or not partition.whole:
        return _objects(partition, partition.schema.names)
    if not partition.added:
        return [partition.written, b"\n"]
    pairs = zip(partition.written.split(b"\n"), _objects(partition, partition.added), strict=True)
    return [_merged(row, added) for row, added in pairs]


def _merged(row: bytes, added: bytes) -> bytes:
    """One JSON object with the members of both."""
    return added if row == b"{}" else b"%b,%b" % (row[:-1], added[1:])


def _objects(partition: Partition, names: Iterable[str]) -> list[bytes]:
    cells = partition.cells
    columns = {name: _values(cells[name]) if name in cells else _exact(partition.values(name)) for name in names}
    return [orjson.dumps(record, option=_OPTIONS) for record in as_records(columns, len(partition))]


def _values(cells: pa.ChunkedArray) -> list[Any]:
    """Values that orjson writes exactly."""
    kind = cells.type
    if is_list(kind) and kind.value_type in (pa.float32(), pa.float64()):
        flat = pc.list_flatten(cells).to_numpy()
        if np.isfinite(flat).all():
            lengths = pc.list_value_length(cells).to_pylist()
            ends = np.cumsum([length or 0 for length in lengths]).tolist()
            return [None if n is None else flat[end - n : end] for n, end in zip(lengths, ends, strict=True)]
    if kind == JSON:
        return [_spliced(text) for text in cells.to_pylist()]
    values = to_python(cells)
    if kind in (pa.float32(), pa.float64()) and pc.all(pc.is_finite(cells), min_count=0).as_py():
        return values
    if all(map(_is_plain, leaves(kind))) and "map<" not in str(kind) and "extension<" not in str(kind):
        return values
    return _exact(values)


def _exact(values: list[Any]) -> list[Any]:
    return [None if value is None else orjson.Fragment(jsontext.dumps(value)) for value in values]


def _spliced(text: str | None) -> orjson.Fragment | None:
    """A JSON cell's own text, on one line. Text that is not JSON becomes a string."""
    if text is None:
        return None
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return orjson.Fragment(jsontext.dumps(jsontext.loads(text)))
        except ValueError:
            return orjson.Fragment(jsontext.dumps(text))
    return orjson.Fragment(text.replace("\n", " ").replace("\r", " "))


def _is_plain(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind)) or kind in (pa.string(), pa.large_string(), pa.bool_(), pa.null())
