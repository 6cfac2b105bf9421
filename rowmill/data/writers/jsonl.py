"""JSON Lines. A row that came as JSON is written as it came, with the added columns after its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import jsontext
from rowmill._util.write_behind import write_behind
from rowmill.data.cells import in_one_piece, to_python
from rowmill.data.partition import Partition
from rowmill.data.schema import JSON, is_list, leaves
from rowmill.job.formats import OutputOptions

_LINE_BREAK = orjson.Fragment(b"\n")


def write(partitions: Iterable[Partition], schema: pa.Schema, path: Path, options: OutputOptions) -> int:
    with path.open("wb") as file, write_behind() as behind:
        for partition in partitions:
            data = _lines(partition)
            if not data.isascii():
                # str.splitlines and some editors end a line at these, which JSON allows only within a string.
                for character in "\u2028\u2029\x85":
                    data = data.replace(character.encode(), b"\\u%04x" % ord(character))
            behind(file.write, data)
    return 0


def _lines(partition: Partition) -> bytes:
    """Arrow puts them together, from the JSON of each cell."""
    if not len(partition):
        return b""
    if partition.written is None or not partition.whole:
        names, starts = partition.schema.names, [_bytes(b"{")]
    elif partition.added:
        names, starts = partition.added, _left_open(partition.written)
    else:
        return partition.written + b"\n"
    if not names:
        return b"{}\n" * len(partition)
    pieces = starts
    for number, name in enumerate(names):
        pieces += [_bytes(b"%b%b:" % (b"," if number else b"", orjson.dumps(name))), _json_of(partition, name)]
    lines = pc.binary_join_element_wise(*pieces, _bytes(b"}\n"), _bytes(b""))
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()].to_pybytes()


def _left_open(written: bytes) -> list[pa.Array]:
    """Each row without its closing brace, and the comma that must follow it unless it has no member."""
    rows = pa.array(written.split(b"\n"), pa.large_binary())
    return [pc.binary_slice(rows, 0, -1), pc.if_else(pc.equal(rows, _bytes(b"{}")), _bytes(b""), _bytes(b","))]


def _json_of(partition: Partition, name: str) -> pa.Array:
    cells = partition.cells.get(name)
    if cells is not None and cells.null_count == len(cells):
        return pa.repeat(_bytes(b"null"), len(cells))
    if cells is not None and pa.types.is_integer(cells.type):
        return in_one_piece(cells).cast(pa.large_string()).cast(pa.large_binary()).fill_null(b"null")
    # One call for the column, since each result of orjson's holds kilobytes however short it is.
    spaced = [_LINE_BREAK] * (2 * len(partition) - 1)
    spaced[::2] = _exact(partition.values(name)) if cells is None else _values(cells)
    return pa.array(orjson.dumps(spaced, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",\n,"), pa.large_binary())


def _bytes(value: bytes) -> pa.Scalar:
    return pa.scalar(value, pa.large_binary())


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
