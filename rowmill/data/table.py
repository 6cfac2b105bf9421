"""What steps take and give: partitions of rows in local files that never change, and a small reference to them.

A row has an id, which is its number from 0, and a status. In a table made from another, it also has a parent.
A failure is either the whole row's, or only that of the columns that one step was to fill.
"""

import heapq
import uuid
from array import array
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from enum import IntEnum
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, Self

import orjson
import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data.failure_share import Baseline, Tally
from rowmill.data.partition import Partition
from rowmill.types import EMPTY, Failure

# The files of a table's folder.
DATA = "data"  # Each partition's bytes: a part of an Arrow stream, or JSON lines.
INDEX = "partitions.jsonl"  # [rows, bytes, Stored] for each partition.
ORIGINS = "files.jsonl"  # An Origin for each input file.
LINES = "lines"  # As int64: each row's line in its file, or its parent's id.
SCHEMA = "schema.arrow"
NAMES = "names.jsonl"  # Where each row is a file: their names.

FILE_UNIT = "file"
# Hugging Face's features, by column. Unlike pandas' metadata, they hold for whichever of the columns are left.
_FEATURES = b"huggingface"


class Stored(IntEnum):
    """How a partition's bytes are read."""

    JSON = 0
    NEW_STREAM = 1
    SAME_STREAM = 2
    """They continue the Arrow stream of the partition before. A stream never spans two input files."""


@dataclass(frozen=True)
class Origin:
    """The rows that one file gave."""

    start: int
    rows: int
    name: str
    unit: str
    delimiter: str | None
    partition: int
    """The number of its first partition."""
    offsets: tuple[int, int]
    """Where that partition is in the index and in the data."""


@dataclass(frozen=True)
class FailedValues:
    """The rows in which these columns have no value because a step failed."""

    columns: tuple[str, ...]
    marks: str
    """A file like those of `Table.marks`."""

    @property
    def error_column(self) -> str:
        return f"{self.columns[0]}_error"


@dataclass(frozen=True)
class Table:
    """Plain values only, so that it can pass between tasks."""

    folder: str
    rows: int
    digest: str
    """The SHA-256 of the one input file, of the digests of many, or of the rows read when a limit cut them short."""
    files: int
    declared: str | None = None
    """An Arrow file of the columns that input_schema converted."""
    extensions: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    """Files of [row id, kind, detail, status], in order of id, for the rows that failed or are empty."""
    parent: "Table | None" = None
    """The table that its rows were made from. None for an input."""
    failed_values: tuple[FailedValues, ...] = ()
    """They count toward a row's status only through `needing` and `with_all_failures`."""
    selected: tuple[str, ...] | None = None
    """Its only columns, if it has been narrowed to some."""
    baseline: Baseline = field(default_factory=Baseline)
    version: str | int | None = None
    """Of an input that has versions."""

    @property
    def schema(self) -> pa.Schema:
        schema = self._stored_schema()
        features = {key: value for key, value in (schema.metadata or {}).items() if key == _FEATURES} or None
        for path in self._layers:
            with pa.OSFile(path) as file:
                for added in pa.ipc.open_file(file).schema:
                    index = schema.get_field_index(added.name)
                    schema = schema.append(added) if index < 0 else pa.schema(list(schema.set(index, added)), features)
        return schema if self.selected is None else pa.schema(list(map(schema.field, self.selected)), features)

    def _stored_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(Path(self.folder, SCHEMA).read_bytes()))

    def partitions(self, columns: Sequence[str] | None = None) -> Iterator[Partition]:
        """The rows in order, cut more finely where the columns are large. Raises KeyError for an unknown column."""
        everything = Origin(0, self.rows, "", "", None, 0, (0, 0))
        return self._partitions(self.selected if columns is None else columns, everything)

    def partitions_of(self, origin: Origin, columns: Sequence[str]) -> Iterator[Partition]:
        """The partitions of one input file."""
        return self._partitions(columns, origin)

    def _partitions(self, columns: Sequence[str] | None, origin: Origin) -> Iterator[Partition]:
        schema = self.schema.remove_metadata()
        if columns is not None:
            schema = pa.schema([schema.field(name) for name in dict.fromkeys(columns)])
        asked = schema.names
        with ExitStack() as stack:
            # Read, not mapped: mapped pages would count as the process's memory.
            files = {path: pa.ipc.open_file(stack.enter_context(pa.OSFile(path))) for path in self._layers}
            files = {path: file for path, file in files.items() if set(file.schema.names) & set(asked)}
            layered = {name for file in files.values() for name in file.schema.names}
            added = {name for path in self.extensions if path in files for name in files[path].schema.names}
            layers = [
                _Layer(file, origin.partition, origin.start) if path == self.declared else _Layer(file, 0, 0)
                for path, file in files.items()
            ]
            marks = heapq.merge(*map(json_lines, self.marks), key=lambda mark: mark[0])
            mark = next((mark for mark in marks if mark[0] >= origin.start), None)
            stored = self._stored(origin, None if columns is None else [name for name in asked if name not in layered])
            for piece in _within_batches(stack.enter_context(closing(stored)), layers):
                start, rows = piece.start, piece.rows
                by_name = dict(piece.cells)
                for layer in layers:
                    by_name.update(layer.columns(start, rows))
                failures: dict[int, Failure] = {}
                while mark is not None and mark[0] < start + rows:
                    if failures.get(mark[0] - start, EMPTY) == EMPTY:
                        failures[mark[0] - start] = Failure(*mark[1:])
                    mark = next(marks, None)
                cells = {name: by_name[name] for name in asked if name in by_name}
                extra = tuple(name for name in asked if name in added or name in piece.added)
                parents = self.lines(start, rows) if self.parent else None
                yield Partition(start, rows, schema, failures, cells, piece.written, extra, columns is None, parents)

    def _stored(self, origin: Origin, columns: list[str] | None) -> Generator[Partition, None, None]:
        """The partitions as they were written, with at least these columns. None stands for all."""
        start, offset = origin.start, origin.offsets[1]
        read, schema = columns != [], pa.schema([])
        with pa.OSFile(str(Path(self.folder, DATA))) if read else pa.BufferReader(b"") as data:
            for rows, size, stored in json_lines(Path(self.folder, INDEX), origin.offsets[0]):
                if start == origin.start + origin.rows:
                    return
                cells, written = {}, None
                if read and stored == Stored.JSON:
                    data.seek(offset)
                    written = data.read(size)
                elif read:
                    if stored == Stored.NEW_STREAM:
                        data.seek(offset)
                        stream = pa.ipc.open_stream(data)
                    table = _next_rows(stream, rows)
                    cells = dict(zip(table.column_names, table.columns, strict=True))
                yield Partition(start, rows, schema, {}, cells, written)
                start, offset = start + rows, offset + size

    def origins(self) -> Iterator[Origin]:
        return (Origin(**origin) for origin in json_lines(Path(self.folder, ORIGINS)))

    def place(self, row: int, origin: Origin | None = None) -> str:
        """Where the row with this id came from, as in `reviews.csv line 7`."""
        [line] = self.lines(row, 1)
        if self.parent:
            return self.parent.place(line)
        origin = origin or next(origin for origin in self.origins() if row < origin.start + origin.rows)
        if origin.unit == FILE_UNIT:
            return str(next(islice(json_lines(Path(self.folder, NAMES)), row, None)))
        return f"{origin.name} {origin.unit} {line}".lstrip()

    def lines(self, start: int, rows: int) -> Sequence[int]:
        """See LINES."""
        with Path(self.folder, LINES).open("rb") as lines:
            lines.seek(8 * start)
            return array("q", lines.read(8 * rows))

    def extended(self, path: Path) -> Self:
        """The same rows, with the columns of an Arrow IPC file, each of whose record batches fits in memory."""
        return replace(self, extensions=(*self.extensions, str(path)))

    def marked(self, failures: Iterable[tuple[int, Failure]], columns: Sequence[str] | None = None) -> Self:
        """The same rows with more failures, given in order of id: of these columns, or else of the whole row.

        A row keeps its first, unless that is EMPTY. `failures` is read to its end at once, so a step can do its work
        in that generator.
        """
        path = write_marks(self.folder, ([int(row), *failure] for row, failure in failures))
        if columns is None:
            return replace(self, marks=(*self.marks, path))
        return replace(self, failed_values=(*self.failed_values, FailedValues(tuple(columns), path)))

    def needing(self, columns: Collection[str] | None) -> Self:
        """The same rows, where those that lack one of these values, or any, count as failed."""
        needed = [one.marks for one in self.failed_values if columns is None or set(one.columns) & set(columns)]
        return replace(self, marks=(*self.marks, *needed))

    def with_all_failures(self) -> Self:
        """The same rows, where any failure is the whole row's."""
        return replace(self.needing(None), failed_values=())

    def failures(self) -> Iterator[tuple[int, Failure]]:
        """Each row in which anything has failed, with its first failure."""
        last = None
        for row, *fields in heapq.merge(*map(json_lines, self.with_all_failures().marks), key=lambda mark: mark[0]):
            if row != last and (failure := Failure(*fields)) != EMPTY:
                last = row
                yield row, failure

    def failed_rows(self) -> int:
        return sum(1 for _ in self.failures())

    def tally(self) -> Tally:
        return Tally(self.rows, self.failed_rows(), self.baseline)

    def failed_share(self) -> Fraction:
        return self.tally().share

    def least_failed_share(self, failed_rows: int) -> Fraction:
        """The least that it can be when this many rows have failed, which may be among the baseline's."""
        return Tally(self.rows, failed_rows, self.baseline).share

    def with_baseline(self, *sources: "Table") -> Self:
        """The same rows, whose failures so far count as the highest share that failed of these tables."""
        return replace(self, baseline=Baseline(self.failed_rows(), tuple(source.tally() for source in sources)))

    def keep_here(self) -> None:
        """Makes sure that it can be read after its run has ended, for as long as the scratch folder is kept."""

    def added_names(self) -> list[str]:
        """The columns that steps added."""
        return [name for path in self.extensions for name in names_in(path)]

    @property
    def _layers(self) -> list[str]:
        return [*filter(None, [self.declared]), *self.extensions]


class _Layer:
    """Goes through a file of columns, one batch at a time."""

    def __init__(self, file: pa.RecordBatchFileReader, batch: int, start: int) -> None:
        """Begins at the batch of this number, whose first row has the id `start`."""
        self._batches = map(file.get_batch, range(batch, file.num_record_batches))
        self._start = self._end = start

    def advance(self, row: int) -> int:
        """Goes on to the batch that has this row, and returns the id after its last."""
        while self._end <= row:
            self._table = pa.table(next(self._batches))
            self._start, self._end = self._end, self._end + len(self._table)
        return self._end

    def columns(self, start: int, rows: int) -> dict[str, pa.ChunkedArray]:
        table = self._table.slice(start - self._start, rows)
        return dict(zip(table.column_names, table.columns, strict=True))


def _within_batches(partitions: Iterable[Partition], layers: list[_Layer]) -> Iterator[Partition]:
    """Cuts partitions wherever a layer's batch ends."""
    for partition in partitions:
        low, end = partition.start, partition.start + len(partition)
        while low < end:
            high = min([end, *(layer.advance(low) for layer in layers)])
            is_whole = high - low == len(partition)
            yield partition if is_whole else partition.slice(low - partition.start, high - partition.start)
            low = high


def write_marks(folder: str, marks: Iterable[list[Any]]) -> str:
    path = Path(folder, f"marks-{uuid.uuid4().hex}.jsonl")
    with path.open("wb") as file:
        file.writelines(jsontext.dumps(mark) + b"\n" for mark in marks)
    return str(path)


def names_in(path: str) -> list[str]:
    with pa.OSFile(path) as file:
        return pa.ipc.open_file(file).schema.names


def _next_rows(stream: pa.RecordBatchReader, rows: int) -> pa.Table:
    batches = []
    while rows > 0:
        batches.append(stream.read_next_batch())
        rows -= len(batches[-1])
    return pa.Table.from_batches(batches)


def json_lines(path: str | Path, offset: int = 0) -> Iterator[Any]:
    with open(path, "rb") as file:
        file.seek(offset)
        for line in file:
            try:
                yield orjson.loads(line)
            except orjson.JSONDecodeError:
                yield jsontext.loads(line)
