"""The columns that the checks read, copied once: each pass over a snapshot of JSON would parse it again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.data import Table

PIECE_ROWS = 50_000
PIECE_BYTES = 16 << 20
Piece = tuple[pa.Table, np.ndarray[Any, Any]]


class ColumnCopy:
    def __init__(self, snapshot: Table, columns: set[str], folder: Path, *, skip_marked: bool) -> None:
        self.schema = snapshot.schema.remove_metadata()
        self.is_csv = any(origin.delimiter for origin in snapshot.origins())
        self._file = folder / "columns.arrow"
        copied = pa.schema([field for field in self.schema if field.name in columns])
        self._names: list[str] = copied.names
        numbered = copied.append(pa.field("row", pa.int64()))
        with pa.ipc.new_stream(str(self._file), numbered) as writer:
            for table, rows in _regrouped(_stretches(snapshot, self._names, skip_marked)):
                cells = [pa.concat_arrays(column.chunks) for column in table.columns]
                writer.write_batch(pa.RecordBatch.from_arrays([*cells, pa.array(rows)], schema=numbered))

    def pieces(self, columns: list[str]) -> Iterator[Piece]:
        """These columns in pieces of a bounded size, each with its row numbers."""
        included = sorted({*map(self._names.index, columns), len(self._names)})
        with pa.OSFile(str(self._file)) as file:
            for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(included_fields=included)):
                last = batch.num_columns - 1
                yield pa.Table.from_batches([batch]).remove_column(last), batch.column(last).to_numpy()


def _stretches(snapshot: Table, columns: list[str], skip_marked: bool) -> Iterator[Piece]:
    for batch in snapshot.partitions(columns):
        table, rows = batch.arrow(), np.arange(batch.start, batch.start + len(batch))
        marked = sorted(batch.failures) if skip_marked else []
        # Slices, because Arrow cannot filter every type.
        for start, stop in zip([0, *(index + 1 for index in marked)], [*marked, len(batch)], strict=True):
            for at in range(start, stop, PIECE_ROWS):
                yield table.slice(at, min(PIECE_ROWS, stop - at)), rows[at : min(at + PIECE_ROWS, stop)]


def _regrouped(stretches: Iterator[Piece]) -> Iterator[Piece]:
    """Great Expectations takes some milliseconds for a frame, however short."""
    held: list[Piece] = []
    count = size = 0
    for table, rows in stretches:
        held.append((table, rows))
        count, size = count + len(rows), size + table.nbytes
        if count >= PIECE_ROWS or size >= PIECE_BYTES:
            yield _joined(held)
            held, count, size = [], 0, 0
    if held:
        yield _joined(held)


def _joined(held: list[Piece]) -> Piece:
    return pa.concat_tables([table for table, _ in held]), np.concatenate([rows for _, rows in held])
