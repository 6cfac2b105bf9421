"""A shard: a table whose files are in the run's shared folder."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from rowmill.cluster.files import SharedFiles
from rowmill.data import Table, TakenTable
from rowmill.data.table import DATA, INDEX, LINES, NAMES, ORIGINS, SCHEMA


@dataclass(frozen=True)
class Shard:
    table: Table
    """With names in the shared folder in place of its paths. Its rows' ids start from 0."""
    schema: pa.Schema
    stored_schema: pa.Schema
    """Of the columns that were read, under the types that hold the values of all shards."""
    added_names: tuple[str, ...]
    failed_rows: int

    @classmethod
    def upload(cls, table: Table, files: SharedFiles) -> "Shard":
        """Only the files that this process made are sent."""
        files.upload(path for path in map(Path, _files(table)) if path.exists())
        stored_schema = pa.ipc.read_schema(pa.py_buffer(Path(_first(table).folder, SCHEMA).read_bytes()))
        named = _with_paths(table, files.name_of)
        return cls(named, table.schema, stored_schema, tuple(table.added_names()), table.failed_rows())

    def open(self, files: SharedFiles, columns: Collection[str] | None = None) -> Table:
        """The table in this process's scratch folder, of which only these columns can be read. None stands for all."""
        folder = _first(self.table).folder
        needs_data = columns is None or not set(columns).isdisjoint(self.stored_schema.names)
        files.download(name for name in _files(self.table) if needs_data or name != f"{folder}/{DATA}")
        (files.path_of(folder) / SCHEMA).write_bytes(self.stored_schema.serialize())
        return _with_paths(self.table, lambda name: str(files.path_of(name)))


def _first(table: Table) -> Table:
    """The table that holds the values that were read."""
    return _first(table.parent) if isinstance(table, TakenTable) else table


def _files(table: Table) -> Iterator[str]:
    own = (LINES,) if isinstance(table, TakenTable) else (DATA, INDEX, LINES, ORIGINS, NAMES)
    yield from (f"{table.folder}/{name}" for name in own)
    yield from (*filter(None, [table.declared]), *table.extensions, *table.marks)
    yield from (failed.marks for failed in table.failed_values)
    if isinstance(table, TakenTable):
        yield from _files(table.parent)


def _with_paths(table: Table, change: Callable[[str], str]) -> Table:
    """A formatter's records lose their parent, which is no part of them."""
    return replace(
        table,
        folder=change(table.folder),
        declared=table.declared and change(table.declared),
        extensions=tuple(map(change, table.extensions)),
        marks=tuple(map(change, table.marks)),
        failed_values=tuple(replace(failed, marks=change(failed.marks)) for failed in table.failed_values),
        parent=_with_paths(table.parent, change) if isinstance(table, TakenTable) else None,
    )
