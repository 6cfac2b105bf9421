"""The file of columns that a step adds."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import pyarrow as pa

from rowmill.data.compact import with_own_buffers
from rowmill.data.schema import with_leaves
from rowmill.data.sizes import row_bytes, spans


class ColumnWriter(ExitStack):
    """Writes batches that are small enough for `Table.extended`."""

    def __init__(self, scratch: Path, schema: pa.Schema) -> None:
        super().__init__()
        scratch.mkdir(parents=True, exist_ok=True)
        self.path = scratch / f"columns-{uuid.uuid4().hex}.arrow"
        self.schema = schema

    def __enter__(self) -> Self:
        self._file = self.enter_context(pa.ipc.new_file(str(self.path), self.schema))
        return self

    def write(self, columns: Sequence[pa.Array]) -> None:
        rows = pa.table(list(columns), schema=self.schema)
        for low, high in spans(sum(map(row_bytes, columns[1:]), row_bytes(columns[0]))):
            self._file.write_table(with_own_buffers(rows.slice(low, high - low)))


def storable(kind: pa.DataType) -> pa.DataType:
    """Such a file has one dictionary for all of its batches, so categories are written out."""
    return with_leaves(kind, lambda leaf: leaf.value_type if pa.types.is_dictionary(leaf) else leaf)
