"""Writes a table."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data.readers.base import BATCH_BYTES, BATCH_ROWS, JsonRows, RowGroup
from rowmill.data.schema import Columns
from rowmill.data.table import DATA, INDEX, LINES, ORIGINS, SCHEMA, Origin, Table
from rowmill.errors import RowmillError

_MARKS = "marks.jsonl"


class TableWriter(ExitStack):
    def __init__(self, parent: Path) -> None:
        super().__init__()
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="table-", dir=parent)).absolute()
        self.rows = 0
        self.columns = Columns()
        self._files = 0
        self._partitions = 0
        self._file_start = (0, 0, (0, 0))

    def __enter__(self) -> Self:
        names = (DATA, INDEX, LINES, ORIGINS, _MARKS)
        self._open = {name: self.enter_context((self.folder / name).open("wb")) for name in names}
        return self

    def add(self, row_group: RowGroup) -> None:
        if isinstance(row_group.rows, JsonRows):
            data = b"\n".join(row_group.rows.texts)
            self.columns.see_records(row_group.rows.records, surrogates=row_group.rows.surrogates)
        else:
            if (names := self.columns.known_as(row_group.rows.column_names)) != row_group.rows.column_names:
                row_group.rows = row_group.rows.rename_columns(names)
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, row_group.rows.schema) as stream:
                stream.write_table(row_group.rows)
            data = sink.getvalue()
            self.columns.see_table(row_group.rows)
        self._open[DATA].write(data)
        self._open[LINES].write(array("q", row_group.lines))
        self._log(INDEX, [len(row_group), len(data), isinstance(row_group.rows, JsonRows)])
        for index, failure in sorted(row_group.failures.items()):
            self._log(_MARKS, [self.rows + index, *failure])
        self.rows += len(row_group)
        self._partitions += 1

    def end_file(self, name: str, unit: str, delimiter: str | None = None) -> None:
        row, partition, offsets = self._file_start
        self._log(ORIGINS, Origin(row, self.rows - row, name, unit, delimiter, partition, offsets))
        self._files += 1
        self._file_start = (self.rows, self._partitions, (self._open[INDEX].tell(), self._open[DATA].tell()))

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


def from_records(records: Iterable[dict[str, Any]], folder: Path, parent: Table | None = None) -> Table:
    """A table of Python records, which are treated like JSON rows. With a parent, there is one for each of its rows."""
    first = 0 if parent else 1  # Ids count from 0, and lines from 1.
    with TableWriter(folder) as writer:
        for texts in _as_json(records):
            lines = range(first + writer.rows, first + writer.rows + len(texts))
            writer.add(RowGroup(JsonRows(texts, jsontext.loads(b"[%b]" % b",".join(texts)), surrogates=True), lines))
        writer.end_file("", "row")
        return replace(writer.finish(), parent=parent)


def _as_json(records: Iterable[dict[str, Any]]) -> Iterator[list[bytes]]:
    texts, size = [], 0
    for number, record in enumerate(records, 1):
        try:
            if not isinstance(record, dict):
                raise TypeError(f"it is a {type(record).__name__}")
            "".join(map(str, record)).encode()  # A column's name cannot hold a lone surrogate.
            texts.append(jsontext.dumps(record))
        except (TypeError, ValueError) as error:
            remedy = "Return a dict of text, numbers, dates, lists and dicts."
            raise RowmillError(f"The record for row {number} cannot be written: {error}. {remedy}") from error
        size += len(texts[-1])
        if len(texts) == BATCH_ROWS or size >= BATCH_BYTES:
            yield texts
            texts, size = [], 0
    if texts:
        yield texts
