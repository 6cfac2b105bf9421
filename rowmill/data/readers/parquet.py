"""Parquet files, read in batches that are sized by bytes."""

from collections.abc import Generator, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.data.readers.arrow import row_groups
from rowmill.data.readers.base import BATCH_BYTES, BATCH_ROWS, RowGroup
from rowmill.data.readers.source import BLOCK, Source

_PROBE_ROWS = 16


def read(source: Source) -> Generator[RowGroup, None, None]:
    file = source.seekable()
    try:
        # Without a buffer size, a whole column of a row group is read at once.
        parquet = pq.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
        yield from row_groups(_batches(parquet), source)
    except (pa.ArrowException, OSError) as error:
        raise source.damaged("Parquet data", error) from error


def _batches(parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    if parquet.metadata.num_rows > _PROBE_ROWS:
        # The metadata counts a repeated value, such as a document that many rows share, only once.
        probe = next(parquet.iter_batches(_PROBE_ROWS, use_threads=False))
        row_bytes = max(row_bytes, probe.nbytes // _PROBE_ROWS)
    rows = max(1, min(BATCH_ROWS // 4, BATCH_BYTES // (row_bytes + 1)))
    for group in range(parquet.num_row_groups):
        yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)
