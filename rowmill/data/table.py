"""What steps take and give: partitions of rows in local files that never change, and a small reference to them.

A row has an id, which is its number from 0, and a status. In a table made from another, it also has a parent.
"""

import heapq
import uuid
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data.partition import Partition
from rowmill.types import Failure

# The files of a table's folder.
DATA = "data"  # Each partition's bytes: an Arrow stream, or JSON lines.
INDEX = "partitions.jsonl"  # [rows, bytes, whether it is JSON] for each partition.
ORIGINS = "files.jsonl"  # An Origin for each input file.
LINES = "lines"  # As int64: each row's line in its file, or its parent's id.
SCHEMA = "schema.arrow"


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

    @property
    def schema(self) -> pa.Schema:
        schema = pa.ipc.read_schema(pa.py_buffer(Path(self.folder, SCHEMA).read_bytes()))
        for path in self._layers:
            with pa.OSFile(path) as file:
                for field in pa.ipc.open_file(file).schema:
                    index = schema.get_field_index(field.name)
                    schema = schema.append(field) if index < 0 else schema.set(index, field).remove_metadata()
        return schema

    def partitions(self, columns: Sequence[str] | None = None) -> Iterator[Partition]:
        """The rows in order, cut at the same places on every call. Raises KeyError for an unknown column."""
        return self._partitions(columns, Origin(0, self.rows, "", "", None, 0, (0, 0)))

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
            data = stack.enter_context(pa.OSFile(str(Path(self.folder, DATA))))
            layers = {path: pa.ipc.open_file(stack.enter_context(pa.OSFile(path))) for path in self._layers}
            layers = {path: layer for path, layer in layers.items() if set(layer.schema.names) & set(asked)}
            layered = {name for layer in layers.values() for name in layer.schema.names}
            added = {name for path in self.extensions if path in layers for name in layers[path].schema.names}
            marks = heapq.merge(*map(_json_lines, self.marks), key=lambda mark: mark[0])
            mark = next((mark for mark in marks if mark[0] >= origin.start), None)
            start, offset = origin.start, origin.offsets[1]
            index = _json_lines(Path(self.folder, INDEX), origin.offsets[0])
            for number, (rows, size, is_json) in enumerate(index, origin.partition):
                if start == origin.start + origin.rows:
                    return
                tables, written = [], None
                if columns is None or not layered.issuperset(asked):
                    data.seek(offset)
                    if is_json:
                        written = data.read(size)
                    else:
                        tables.append(pa.ipc.open_stream(data.read_buffer(size)).read_all())
                tables += [pa.Table.from_batches([layer.get_batch(number)]) for layer in layers.values()]
                assert all(len(table) == rows for table in tables), "added columns are out of step with the rows"
                columns_by_name: dict[str, pa.ChunkedArray] = {}
                for table in tables:
                    columns_by_name.update(zip(table.column_names, table.columns, strict=True))
                failures: dict[int, Failure] = {}
                while mark is not None and mark[0] < start + rows:
                    failures.setdefault(mark[0] - start, Failure(*mark[1:]))
                    mark = next(marks, None)
                cells = {name: columns_by_name[name] for name in asked if name in columns_by_name}
                extra = tuple(name for name in asked if name in added)
                parents = self._lines(start, rows) if self.parent else None
                yield Partition(start, rows, schema, failures, cells, written, extra, columns is None, parents)
                start, offset = start + rows, offset + size

    def origins(self) -> Iterator[Origin]:
        return (Origin(**origin) for origin in _json_lines(Path(self.folder, ORIGINS)))

    def place(self, row: int, origin: Origin | None = None) -> str:
        """Where the row with this id came from, as in `reviews.csv line 7`."""
        [line] = self._lines(row, 1)
        if self.parent:
            return self.parent.place(line)
        origin = origin or next(origin for origin in self.origins() if row < origin.start + origin.rows)
        return f"{origin.name} {origin.unit} {line}".lstrip()

    def _lines(self, start: int, rows: int) -> Sequence[int]:
        with Path(self.folder, LINES).open("rb") as lines:
            lines.seek(8 * start)
            return array("q", lines.read(8 * rows))

    def extended(self, path: Path) -> "Table":
        """The same rows, with the columns of an Arrow IPC file that has one record batch for each partition."""
        return replace(self, extensions=(*self.extensions, str(path)))

    def marked(self, failures: Iterable[tuple[int, Failure]]) -> "Table":
        """The same rows with more failures, given in order of id. A row keeps its first."""
        path = Path(self.folder, f"marks-{uuid.uuid4().hex}.jsonl")
        with path.open("wb") as file:
            file.writelines(jsontext.dumps([int(row), *failure]) + b"\n" for row, failure in failures)
        return replace(self, marks=(*self.marks, str(path)))

    @property
    def _layers(self) -> list[str]:
        return [*filter(None, [self.declared]), *self.extensions]


def _json_lines(path: str | Path, offset: int = 0) -> Iterator[Any]:
    with open(path, "rb") as file:
        file.seek(offset)
        for line in file:
            try:
                yield orjson.loads(line)
            except orjson.JSONDecodeError:
                yield jsontext.loads(line)
