"""Parquet files, read in batches that are sized by bytes."""

from collections.abc import Generator, Iterator
from functools import cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.data.readers import int96
from rowmill.data.readers.arrow import row_groups
from rowmill.data.readers.base import RowGroup
from rowmill.data.readers.parquet_sizes import rows_at_once
from rowmill.data.readers.source import BLOCK, Source


def read(source: Source) -> Generator[RowGroup, None, None]:
    file = source.seekable()
    try:
        # Without a buffer size, a whole column of a row group is read at once.
        opened = partial(pq.ParquetFile, file, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
        parquet = opened()
        opened = partial(opened, metadata=parquet.metadata)
        sizes = cache(partial(rows_at_once, parquet, opened))

        def batches(reader: pq.ParquetFile, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
            for group in range(parquet.num_row_groups):
                if parquet.metadata.row_group(group).num_rows:
                    yield from reader.iter_batches(sizes(group), [group], columns, use_threads=False)

        in_microseconds = opened(coerce_int96_timestamp_unit="us")
        source.schema = parquet.schema_arrow
        yield from row_groups(int96.exact_batches(batches, parquet, in_microseconds, source.name), source)
    except (pa.ArrowException, OSError) as error:
        raise source.damaged("Parquet data", error) from error
