"""Writes a snapshot."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from rowmill.datasets import jsontext
from rowmill.datasets.readers.base import BATCH_BYTES, BATCH_ROWS, Chunk, JsonRows
from rowmill.datasets.schema import Columns
from rowmill.datasets.snapshot import DATA, INDEX, LINES, ORIGINS, SCHEMA, Origin, Snapshot
from rowmill.errors import RowmillError

_MARKS = "marks.jsonl"


class Recorder(ExitStack):
    def __init__(self, parent: Path) -> None:
        super().__init__()
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="snapshot-", dir=parent)).absolute()
        self.rows = 0
        self.columns = Columns()
        self._files = 0
        self._batches = 0
        self._file_start = (0, 0, (0, 0))

    def __enter__(self) -> Self:
        names = (DATA, INDEX, LINES, ORIGINS, _MARKS)
        self._open = {name: self.enter_context((self.folder / name).open("wb")) for name in names}
        return self

    def add(self, chunk: Chunk) -> None:
        if isinstance(chunk.rows, JsonRows):
            data = b"\n".join(chunk.rows.texts)
            self.columns.see_records(chunk.rows.records, surrogates=chunk.rows.surrogates)
        else:
            if (names := self.columns.known_as(chunk.rows.column_names)) != chunk.rows.column_names:
                chunk.rows = chunk.rows.rename_columns(names)
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, chunk.rows.schema) as stream:
                stream.write_table(chunk.rows)
            data = sink.getvalue()
            self.columns.see_table(chunk.rows)
        self._open[DATA].write(data)
        self._open[LINES].write(array("q", chunk.lines))
        self._log(INDEX, [len(chunk), len(data), isinstance(chunk.rows, JsonRows)])
        for index, why in sorted(chunk.problems.items()):
            self._log(_MARKS, [self.rows + index, why])
        self.rows += len(chunk)
        self._batches += 1

    def end_file(self, name: str, unit: str, delimiter: str | None = None) -> None:
        row, batch, offsets = self._file_start
        self._log(ORIGINS, Origin(row, self.rows - row, name, unit, delimiter, batch, offsets))
        self._files += 1
        self._file_start = (self.rows, self._batches, (self._open[INDEX].tell(), self._open[DATA].tell()))

    def finish(self, digest: str | None = None) -> Snapshot:
        """Without a digest, the rows' own stands in."""
        self.close()
        (self.folder / SCHEMA).write_bytes(self.columns.schema().serialize())
        if digest is None:
            with (self.folder / DATA).open("rb") as data:
                digest = hashlib.file_digest(data, "sha256").hexdigest()
        return Snapshot(str(self.folder), self.rows, digest, self._files, marks=(str(self.folder / _MARKS),))

    def _log(self, name: str, value: Any) -> None:
        self._open[name].write(jsontext.dumps(value) + b"\n")


def from_records(records: Iterable[dict[str, Any]], folder: Path) -> Snapshot:
    """A snapshot of Python records, which are treated like JSON rows."""
    with Recorder(folder) as recorder:
        for texts in _as_json(records):
            lines = range(recorder.rows + 1, recorder.rows + len(texts) + 1)
            recorder.add(Chunk(JsonRows(texts, jsontext.loads(b"[%b]" % b",".join(texts)), surrogates=True), lines))
        recorder.end_file("", "row")
        return recorder.finish()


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
