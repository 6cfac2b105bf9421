from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.datasets.batch import Batch
from rowmill.errors import RowmillError
from rowmill.job.formats import OutputOptions

_GROUP_BYTES = 32 * 2**20
_GROUP_ROWS = 2**17


def write(batches: Iterable[Batch], schema: pa.Schema, path: Path, options: OutputOptions) -> int:
    try:
        with pq.ParquetWriter(path, schema, compression="zstd", compression_level=1) as file:
            for group in _row_groups(batches):
                file.write_table(group)
    except pa.ArrowNotImplementedError as error:
        raise RowmillError(f"Parquet cannot hold one of the columns: {error}. Write .jsonl instead.") from error
    return 0


def _row_groups(batches: Iterable[Batch]) -> Iterator[pa.Table]:
    tables, rows, size = [], 0, 0
    for batch in batches:
        tables.append(batch.arrow())
        rows, size = rows + len(batch), size + tables[-1].nbytes
        if size >= _GROUP_BYTES or rows >= _GROUP_ROWS:
            yield pa.concat_tables(tables)
            tables, rows, size = [], 0, 0
    if tables:
        yield pa.concat_tables(tables)
