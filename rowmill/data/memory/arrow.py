"""Arrow tables, and anything that gives a stream of Arrow batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from rowmill.data.memory.base import Original, Reading
from rowmill.data.memory.table_columns import arrow_columns, changed_names
from rowmill.data.readers.base import BATCH_BYTES, BATCH_ROWS, RowGroup, refuse_repeated
from rowmill.data.table import Table
from rowmill.errors import InputRefused


class OriginalTable(Original):
    def __init__(self, rows: pa.Table | pa.RecordBatch) -> None:
        self.table = pa.table(rows)


def read_stream(stream: Any, reading: Reading) -> Iterator[RowGroup]:
    try:
        reader = stream if isinstance(stream, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(stream)
        refuse_repeated(reader.schema.names, reading.name)
        yield from row_groups(reader, reading)
    except (pa.ArrowException, OSError) as error:
        remedy = "Check that pyarrow.table() can read it."
        raise InputRefused(f"{reading.name}: its Arrow stream failed: {error}. {remedy}") from error


def row_groups(batches: Iterable[pa.RecordBatch], reading: Reading) -> Iterator[RowGroup]:
    """Joins small batches, and takes none beyond the limit."""
    waiting: list[pa.RecordBatch] = []
    start = end = size = 0
    for batch in batches:
        waiting.append(batch)
        end, size = end + len(batch), size + batch.nbytes
        if reading.limit is not None and end >= reading.limit:
            break
        if end - start >= BATCH_ROWS // 2 or size >= BATCH_BYTES // 2:
            yield RowGroup(pa.Table.from_batches(waiting), range(start, end))
            waiting, start, size = [], end, 0
    if waiting:
        yield RowGroup(pa.Table.from_batches(waiting), range(start, end))


def to_arrow(table: Table, original: Original) -> pa.Table:
    """The rows as an Arrow table. JSON columns have Arrow's JSON type."""
    schema = table.schema
    if table.parent or not isinstance(original, OriginalTable):
        return arrow_columns(table, schema.names).replace_schema_metadata(schema.metadata)
    result = original.table.slice(0, table.rows).replace_schema_metadata(schema.metadata)
    changed = arrow_columns(table, changed_names(table))
    for field, cells in zip(changed.schema, changed.columns, strict=True):
        index = result.schema.get_field_index(field.name)
        result = result.append_column(field, cells) if index < 0 else result.set_column(index, field, cells)
    return result
