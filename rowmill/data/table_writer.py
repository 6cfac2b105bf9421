"""Writes a table."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data.readers.base import BATCH_BYTES, BATCH_ROWS, JsonRows, RowGroup
from rowmill.data.schema import Columns
from rowmill.data.table import DATA, INDEX, LINES, ORIGINS, SCHEMA, Origin, Table
from rowmill.errors import RowmillError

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
        self._file_start = _FileStart(row=0, partition=0, offsets=(0, 0))

    def __enter__(self) -> Self:
        names = (DATA, INDEX, LINES, ORIGINS, _MARKS)
        self._open = {name: self.enter_context((self.folder / name).open("wb")) for name in names}
        return self

    def add(self, row_group: RowGroup) -> None:
        rows = row_group.rows
        if isinstance(rows, JsonRows):
            self.columns.see_records(rows.records, surrogates=rows.surrogates)
            data = b"\n".join(rows.texts)
        else:
            names = self.columns.known_as(rows.column_names)
            if names != rows.column_names:
                rows = rows.rename_columns(names)
            self.columns.see_table(rows)
            data = _as_arrow_stream(rows)
        self._open[DATA].write(data)
        self._open[LINES].write(array("q", row_group.lines))
        self._log(INDEX, [len(row_group), len(data), isinstance(rows, JsonRows)])
        for index, failure in sorted(row_group.failures.items()):
            self._log(_MARKS, [self.rows + index, *failure])
        self.rows += len(row_group)
        self._partitions += 1

    def end_file(self, name: str, unit: str, delimiter: str | None = None) -> None:
        """Notes that the rows added since the last call came from one input, which counts them in `unit`s."""
        start = self._file_start
        rows = self.rows - start.row
        self._log(ORIGINS, Origin(start.row, rows, name, unit, delimiter, start.partition, start.offsets))
        self._files += 1
        offsets = (self._open[INDEX].tell(), self._open[DATA].tell())
        self._file_start = _FileStart(self.rows, self._partitions, offsets)

    def finish(self, digest: str | None = None) -> Table:
        """Without a digest, the rows' own stands in."""
        self.close()
        (self.folder / SCHEMA).write_bytes(self.columns.schema().serialize())
        if digest is None:
            with (self.folder / DATA).open("rb") as data:
                digest = hashlib.file_digest(data, "sha256").hexdigest()
        return Table(str(self.folder), self.rows, digest, self._files, marks=(str(self.folder / _MARKS),))

    def _log(self, name: str, value: Any) -> None:
        self._open[name].write(jsontext.dumps(value) + b"\n")


def _as_arrow_stream(rows: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows)
    return sink.getvalue()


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
