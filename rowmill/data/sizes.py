"""What rows weigh, and batches that keep to a weight.

Arrow's `nbytes` does not say. It counts a whole dictionary or a view's buffers for every slice of them, and it counts
once a value that many rows share, though each row gets its own copy in Python, in JSON and in a prompt.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rowmill.data.arrays import is_any_list, is_view, leaf_arrays
from rowmill.data.schema import is_list

BATCH_ROWS = 8192
BATCH_BYTES = 8 * 2**20

_OFFSETS = {pa.string().id: "i4", pa.binary().id: "i4", pa.large_string().id: "i8", pa.large_binary().id: "i8"}
_VIEW_BYTES = 16


def spans(row_bytes: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Cuts rows of these sizes into runs of at most BATCH_BYTES. A larger row is alone."""
    ends = np.cumsum(row_bytes)
    low = 0
    while low < len(ends):
        most = ends[low] - row_bytes[low] + BATCH_BYTES
        high = max(low + 1, int(np.searchsorted(ends, most, side="right")))
        yield low, high
        low = high


def decoded_bytes(rows: pa.Table) -> int:
    """With each row's values written out."""
    return sum(_bytes(cells, decoded=True) for cells in _chunks(rows))


def row_bytes(cells: pa.ChunkedArray | pa.Array) -> NDArray[np.int64]:
    """Each row's share of that. For a rare type, such as a map, it is their average."""
    kind, nothing = cells.type, np.zeros(len(cells), np.int64)
    if not len(cells):
        return nothing
    if isinstance(cells, pa.ChunkedArray):
        return np.concatenate([row_bytes(chunk) for chunk in cells.chunks])
    if isinstance(kind, pa.BaseExtensionType):
        return row_bytes(cells.storage)
    if pa.types.is_struct(kind):
        return sum((row_bytes(cells.field(index)) for index in range(kind.num_fields)), nothing)
    if is_list(kind):
        before_item = np.concatenate([[0], np.cumsum(row_bytes(cells.flatten()))])
        return np.diff(before_item[np.cumsum(pc.list_value_length(cells).fill_null(0).to_numpy())], prepend=0)
    each = lengths(cells)
    return nothing + _bytes(cells, decoded=True) // len(cells) if each is None else each


class Load:
    """The rows and the memory of batches that are held together.

    A dictionary that they share counts for nothing: it is in memory however few of them there are.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.bytes = 0
        self._dictionaries: set[tuple[int, ...]] = set()

    def add(self, rows: pa.Table | pa.RecordBatch) -> None:
        for cells in _chunks(rows):
            self.bytes += _bytes(cells, decoded=False)
            for dictionary in dictionaries(cells):
                if self.rows and identity(dictionary) not in self._dictionaries:
                    self.bytes += dictionary.nbytes
                self._dictionaries.add(identity(dictionary))
        self.rows += len(rows)


def gathered(batches: Iterable[pa.RecordBatch], limit: int | None = None) -> Iterator[pa.Table]:
    """Joins small batches into tables of a useful size. It takes no batch beyond `limit` rows."""
    waiting: list[pa.RecordBatch] = []
    load, rows = Load(), 0
    for batch in batches:
        waiting.append(batch)
        load.add(batch)
        rows += len(batch)
        if limit is not None and rows >= limit:
            break
        if load.rows >= BATCH_ROWS // 2 or load.bytes >= BATCH_BYTES // 2:
            yield pa.Table.from_batches(waiting)
            waiting, load = [], Load()
    if waiting:
        yield pa.Table.from_batches(waiting)


def dictionaries(cells: pa.Array) -> list[pa.Array]:
    return [leaf.dictionary for leaf in leaf_arrays(cells) if pa.types.is_dictionary(leaf.type)]


def identity(dictionary: pa.Array) -> tuple[int, ...]:
    """The same for arrays that are the same memory, for as long as they are held."""
    return (dictionary.offset, len(dictionary), *(buffer.address for buffer in dictionary.buffers() if buffer))


def lengths(cells: pa.Array, positions: Any = slice(None)) -> NDArray[np.int64] | None:
    """The bytes of the values at these positions, without a pass over the others. None unless they are strings."""
    if not len(cells):
        return np.zeros(0, np.int64)
    if is_view(cells.type):
        # A view starts with its value's length. That of a null may be anything.
        views = np.frombuffer(cells.buffers()[1], np.int32, 4 * len(cells), _VIEW_BYTES * cells.offset)
        valid = cells.is_valid().to_numpy(zero_copy_only=False)
        return np.where(valid[positions], views[::4][positions], 0).astype(np.int64)
    if cells.type.id not in _OFFSETS:
        return None
    offsets = np.frombuffer(cells.buffers()[1], _OFFSETS[cells.type.id], cells.offset + len(cells) + 1)[cells.offset :]
    return (offsets[1:][positions] - offsets[:-1][positions]).astype(np.int64)


def _chunks(rows: pa.Table | pa.RecordBatch) -> list[pa.Array]:
    return rows.columns if isinstance(rows, pa.RecordBatch) else [one for cells in rows.columns for one in cells.chunks]


def _bytes(cells: pa.Array, *, decoded: bool) -> int:
    kind = cells.type
    if not len(cells):
        return 0
    if isinstance(kind, pa.BaseExtensionType):
        return _bytes(cells.storage, decoded=decoded)
    if pa.types.is_struct(kind):
        return sum(_bytes(cells.field(index), decoded=decoded) for index in range(kind.num_fields))
    if is_any_list(kind):
        return 4 * len(cells) + _bytes(_items(cells), decoded=decoded)
    if pa.types.is_dictionary(kind):
        return cells.indices.nbytes + (_bytes_looked_up(cells) if decoded else 0)
    if pa.types.is_run_end_encoded(kind) and decoded:
        runs = cells.values.slice(cells.find_physical_offset(), cells.find_physical_length())
        return _bytes(runs, decoded=True) * len(cells) // len(runs)
    if is_view(kind) and (each := lengths(cells)) is not None:
        return _VIEW_BYTES * len(cells) + int(each.sum())
    return cells.nbytes


def _items(lists: pa.Array) -> pa.Array:
    if pa.types.is_map(lists.type):  # Arrow does not flatten a map.
        return lists.values[lists.offsets[0].as_py() : lists.offsets[-1].as_py()]
    return lists.flatten()


def _bytes_looked_up(cells: pa.DictionaryArray) -> int:
    indices = cells.indices.drop_null().to_numpy()
    if (each := lengths(cells.dictionary, indices)) is not None:
        return int(each.sum())
    return cells.dictionary.nbytes * len(indices) // len(cells.dictionary)
