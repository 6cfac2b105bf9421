"""Arrow tables, and anything that gives a stream of Arrow batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from rowmill.data.memory.base import Original, Reading
from rowmill.data.memory.table_columns import arrow_columns, changed_names
from rowmill.data.readers.base import RowGroup, refuse_repeated
from rowmill.data.sizes import gathered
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
    start = 0
    for rows in gathered(batches, reading.limit):
        yield RowGroup(rows, range(start, start + len(rows)))
        start += len(rows)


def to_arrow(table: Table, original: Original) -> pa.Table:
    """The rows as an Arrow table. JSON columns have Arrow's JSON type."""
    schema = table.schema
    if table.parent or table.selected or not isinstance(original, OriginalTable):
        return arrow_columns(table, schema.names).replace_schema_metadata(schema.metadata)
    result = original.table.slice(0, table.rows).replace_schema_metadata(schema.metadata)
    changed = arrow_columns(table, changed_names(table))
    for field, cells in zip(changed.schema, changed.columns, strict=True):
        index = result.schema.get_field_index(field.name)
        result = result.append_column(field, cells) if index < 0 else result.set_column(index, field, cells)
    return result
