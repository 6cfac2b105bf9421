"""Writes a table."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data.compact import with_own_buffers
from rowmill.data.partition import Partition
from rowmill.data.readers.base import JsonRows, RowGroup
from rowmill.data.schema import Columns
from rowmill.data.sizes import BATCH_BYTES, BATCH_ROWS
from rowmill.data.table import DATA, INDEX, LINES, NAMES, ORIGINS, SCHEMA, Origin, Stored, Table
from rowmill.errors import RowmillError
from rowmill.types import Failure

_MARKS = "marks.jsonl"


class _FileStart(NamedTuple):
    """Where the input file that is being written began."""

    row: int
    partition: int
    offsets: tuple[int, int]
    """In the index and in the data."""


class TableWriter(ExitStack):
    """Each row group that is added becomes one partition."""

    def __init__(self, parent: Path) -> None:
        super().__init__()
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="table-", dir=parent)).absolute()
        self.rows = 0
        self.columns = Columns()
        self._files = 0
        self._partitions = 0
        self._stream: pa.RecordBatchStreamWriter | None = None
        self._stream_schema: pa.Schema | None = None
        self._file_start = _FileStart(row=0, partition=0, offsets=(0, 0))

    def __enter__(self) -> Self:
        names = (DATA, INDEX, LINES, ORIGINS, NAMES, _MARKS)
        self._open = {name: self.enter_context((self.folder / name).open("wb")) for name in names}
        return self

    def add(self, row_group: RowGroup) -> None:
        rows, data = row_group.rows, self._open[DATA]
        start = data.tell()
        if isinstance(rows, JsonRows):
            self.columns.see_records(rows.records, surrogates=rows.surrogates)
            self._end_stream()
            data.write(b"\n".join(rows.texts))
            stored = Stored.JSON
        else:
            names = self.columns.known_as(rows.column_names)
            if names != rows.column_names:
                rows = rows.rename_columns(names)
            rows = with_own_buffers(rows)
            self.columns.see_table(rows)
            stored = self._write_arrow(rows)
        self._end_partition(start, stored, row_group.lines, row_group.failures)

    def copy(self, partition: Partition, lines: Sequence[int]) -> None:
        """Adds a partition as another table stores it. Its values are not looked at, so give `finish` a schema."""
        start = self._open[DATA].tell()
        if partition.written is None:
            stored = self._write_arrow(pa.table(partition.cells))
        else:
            self._end_stream()
            self._open[DATA].write(partition.written)
            stored = Stored.JSON
        self._end_partition(start, stored, lines, partition.failures)

    def add_file_name(self, name: str) -> None:
        """Where each row is a file: the name of the next."""
        self._log(NAMES, name)

    def _end_partition(self, start: int, stored: Stored, lines: Sequence[int], failures: Mapping[int, Failure]) -> None:
        self._open[LINES].write(array("q", lines))
        self._log(INDEX, [len(lines), self._open[DATA].tell() - start, stored])
        for index, failure in sorted(failures.items()):
            self._log(_MARKS, [self.rows + index, *failure])
        self.rows += len(lines)
        self._partitions += 1

    def end_file(self, name: str, unit: str, delimiter: str | None = None) -> None:
        """Notes that the rows added since the last call came from one input, which counts them in `unit`s."""
        self._end_stream()
        start = self._file_start
        rows = self.rows - start.row
        self._log(ORIGINS, Origin(start.row, rows, name, unit, delimiter, start.partition, start.offsets))
        self._files += 1
        offsets = (self._open[INDEX].tell(), self._open[DATA].tell())
        self._file_start = _FileStart(self.rows, self._partitions, offsets)

    def finish(self, digest: str | None = None, schema: pa.Schema | None = None) -> Table:
        """Without a digest, the rows' own stands in."""
        self.close()
        (self.folder / SCHEMA).write_bytes((self.columns.schema() if schema is None else schema).serialize())
        if digest is None:
            with (self.folder / DATA).open("rb") as data:
                digest = hashlib.file_digest(data, "sha256").hexdigest()
        return Table(str(self.folder), self.rows, digest, self._files, marks=(str(self.folder / _MARKS),))

    def _write_arrow(self, rows: pa.Table) -> Stored:
        """A file's partitions share a stream, which stores a dictionary once, and then only what is added to it."""
        stored = Stored.SAME_STREAM
        if self._stream is None or rows.schema != self._stream_schema:
            options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
            self._stream = pa.ipc.new_stream(self._open[DATA], rows.schema, options=options)
            self._stream_schema, stored = rows.schema, Stored.NEW_STREAM
        self._stream.write_table(rows)
        return stored

    def _end_stream(self) -> None:
        # The index says where a stream ends, so it needs no end marker.
        self._stream = None

    def _log(self, name: str, value: Any) -> None:
        self._open[name].write(jsontext.dumps(value) + b"\n")


def from_records(records: Iterable[dict[str, Any]], folder: Path, parent: Table | None = None) -> Table:
    """A table of Python records, which are treated like JSON rows. With a parent, there is one for each of its rows."""
    first = 0 if parent else 1  # Ids count from 0, and lines from 1.
    with TableWriter(folder) as writer:
        for texts in _as_json(records, parent):
            lines = range(first + writer.rows, first + writer.rows + len(texts))
            parsed = jsontext.loads(b"[%b]" % b",".join(texts))
            writer.add(RowGroup(JsonRows(texts, parsed, surrogates=True), lines))
        writer.end_file("", "row")
        return replace(writer.finish(), parent=parent)


def _as_json(records: Iterable[dict[str, Any]], parent: Table | None) -> Iterator[list[bytes]]:
    """The records' texts, one partition at a time."""
    texts, size = [], 0
    for row, record in enumerate(records):
        try:
            if not isinstance(record, dict):
                raise TypeError(f"it is a {type(record).__name__}")
            "".join(map(str, record)).encode()  # A column's name cannot hold a lone surrogate.
            texts.append(jsontext.dumps(record))
        except (TypeError, ValueError) as error:
            remedy = "Return a dict of text, numbers, dates, lists and dicts."
            place = parent.place(row) if parent else f"row {row + 1}"
            raise RowmillError(f"The record for {place} cannot be written: {error}. {remedy}") from error
        size += len(texts[-1])
        if len(texts) == BATCH_ROWS or size >= BATCH_BYTES:
            yield texts
            texts, size = [], 0
    if texts:
        yield texts
