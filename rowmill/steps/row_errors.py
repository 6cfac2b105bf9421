"""One column that says whether anything failed in a row, for a job with several error columns, or with none."""

from itertools import count
from pathlib import Path

import pyarrow as pa

from rowmill.data import Table
from rowmill.steps.added_columns import ColumnWriter
from rowmill.steps.failures import FailureReader, error_column


def with_row_errors(table: Table, scratch: Path) -> Table:
    """The column comes last. An input that another job published has a `row_error` of its own, which stays."""
    taken = {name.lower() for name in table.schema.names}
    name = next(name for name in (f"row_error_{n}" if n > 1 else "row_error" for n in count(1)) if name not in taken)
    failures = FailureReader(table.failures())
    with ColumnWriter(scratch, pa.schema({name: pa.string()})) as writer:
        for partition in table.partitions([]):
            writer.write([error_column(len(partition), failures.within(partition.ids))])
    return table.extended(writer.path)
