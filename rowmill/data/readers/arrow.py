"""Arrow IPC files and streams, which Feather and Hugging Face's save_to_disk also write."""

from collections.abc import Generator, Iterable, Iterator

import pyarrow as pa

from rowmill.data.readers.base import RowGroup, refuse_repeated
from rowmill.data.readers.source import Source
from rowmill.data.sizes import gathered


def read(source: Source) -> Generator[RowGroup, None, None]:
    is_file = source.head().startswith(b"ARROW1")
    file = source.seekable()
    try:
        if is_file:
            reader = pa.ipc.open_file(file)
            yield from row_groups(map(reader.get_batch, range(reader.num_record_batches)), source)
        else:
            yield from row_groups(pa.ipc.open_stream(file), source)
    except (pa.ArrowException, OSError) as error:
        raise source.damaged("Arrow data", error) from error


def row_groups(batches: Iterable[pa.RecordBatch], source: Source) -> Iterator[RowGroup]:
    source.unit = "row"
    row = 1
    for table in gathered(_validated(batches)):
        refuse_repeated(table.column_names, source.name)
        yield RowGroup(table, range(row, row + len(table)))
        row += len(table)


def _validated(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        batch.validate(full=True)
        yield batch
