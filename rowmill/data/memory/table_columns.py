"""A table's whole columns, in memory, so that they outlive its files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.data.cells import no_rows, to_arrow, to_python
from rowmill.data.memory.base import Original
from rowmill.data.schema import JSON, with_leaves
from rowmill.data.table import Table, names_in
from rowmill.data.taken import Ids, TakenTable, ancestor_ids

_SCALARS = {type(None), str, int, float, bool}


def arrow_columns(table: Table, names: Sequence[str]) -> pa.Table:
    pieces = [partition.arrow() for partition in table.partitions(names)]
    return pa.concat_tables(pieces) if pieces else no_rows(table.schema).select(names)


def python_columns(table: Table, names: Sequence[str]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for partition in table.partitions(names):
        for name, values in columns.items():
            values += partition.values(name)
    return columns


def input_rows(table: Table) -> Ids | None:
    """The position in the input of each row. None when they are the input's first rows."""
    is_taken = isinstance(table, TakenTable) or isinstance(table.parent, TakenTable)
    return ancestor_ids(table, np.arange(table.rows)) if is_taken else None


def of_input(values: list[Any], table: Table) -> list[Any]:
    """Of one value for each row of the input, those of the table's rows."""
    rows = input_rows(table)
    return values[: table.rows] if rows is None else [values[row] for row in rows.tolist()]


def is_formatted(table: Table) -> bool:
    """Whether its rows are a formatter's records."""
    return table.parent is not None and not isinstance(table, TakenTable)


def changed_names(table: Table) -> list[str]:
    """The columns that are not the caller's own: those that were converted or added, or all of a formatter's."""
    names = table.schema.names
    if is_formatted(table):
        return names
    changed = set(table.added_names())
    while isinstance(table, TakenTable):
        table = table.parent
    changed.update(names_in(table.declared) if table.declared else ())
    return [name for name in names if name in changed]


def callers_objects(table: Table, original: Original) -> dict[str, list[Any]]:
    """The unchanged columns that hold more than text and numbers, with the caller's own objects in them."""
    if is_formatted(table):
        return {}
    unchanged, rows = set(table.schema.names) - set(changed_names(table)), input_rows(table)
    columns = original.objects(table.rows if rows is None else int(rows.max(initial=0)) + 1)
    objects = {name: cells for name, cells in columns.items() if name in unchanged and set(map(type, cells)) - _SCALARS}
    return {name: of_input(cells, table) for name, cells in objects.items()}


def without_extensions(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """JSON becomes its text, at any depth."""
    return cells.cast(with_leaves(cells.type, lambda leaf: getattr(leaf, "storage_type", leaf)))


def as_json_text(cells: pa.ChunkedArray) -> pa.Array:
    """For a type that a library lacks."""
    return to_arrow(to_python(cells), JSON).storage
