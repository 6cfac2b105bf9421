"""A table's whole columns, in memory, so that they outlive its files."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from rowmill.data.cells import to_arrow, to_python
from rowmill.data.memory.base import Original
from rowmill.data.schema import JSON, with_leaves
from rowmill.data.table import Table

_SCALARS = {type(None), str, int, float, bool}


def arrow_columns(table: Table, names: Sequence[str]) -> pa.Table:
    pieces = [partition.arrow() for partition in table.partitions(names)]
    return pa.concat_tables(pieces) if pieces else table.schema.empty_table().select(names)


def python_columns(table: Table, names: Sequence[str]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for partition in table.partitions(names):
        for name, values in columns.items():
            values += partition.values(name)
    return columns


def added_names(table: Table) -> list[str]:
    """The columns that the run added."""
    return [name for path in table.extensions for name in _names_in(path)]


def changed_names(table: Table) -> list[str]:
    """The columns that are not the caller's own: those that were converted or added, or all of a formatter's."""
    if table.parent:
        return table.schema.names
    converted = _names_in(table.declared) if table.declared else []
    return list(dict.fromkeys([*converted, *added_names(table)]))


def callers_objects(table: Table, original: Original) -> dict[str, list[Any]]:
    """The unchanged columns that hold more than text and numbers, with the caller's own objects in them."""
    if table.parent:
        return {}
    unchanged = set(table.schema.names) - set(changed_names(table))
    columns = original.objects(table.rows)
    return {name: cells for name, cells in columns.items() if name in unchanged and set(map(type, cells)) - _SCALARS}


def without_extensions(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """JSON becomes its text, at any depth."""
    return cells.cast(with_leaves(cells.type, lambda leaf: getattr(leaf, "storage_type", leaf)))


def as_json_text(cells: pa.ChunkedArray) -> pa.Array:
    """For a type that a library lacks."""
    return to_arrow(to_python(cells), JSON).storage


def _names_in(path: str) -> list[str]:
    with pa.OSFile(path) as file:
        return pa.ipc.open_file(file).schema.names
