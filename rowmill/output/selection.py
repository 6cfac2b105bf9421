"""The job's `select`."""

from collections.abc import Sequence
from dataclasses import replace

from rowmill.data import Status, Table, match_column
from rowmill.errors import BadJob
from rowmill.modes.prompt import find_column
from rowmill.types import EMPTY


def selected(table: Table, names: Sequence[str], error_columns: Sequence[str], input_name: str) -> Table:
    """The table's last column is its row errors. It is kept too, if a failed row would pass for a good one without."""
    remedy = "Name one of them, as in [id, output]."
    for name in names:
        if "." in name and not match_column(name, table.schema.names):
            raise BadJob(f"select takes whole columns, and {name} is none. For a field, add a compute step.")
    columns = [find_column(input_name, table.schema, name, f"select has {name}", remedy) for name in names]
    if repeated := [name for position, name in enumerate(columns) if name in columns[:position]]:
        raise BadJob(f"select has {repeated[0]} twice. Keep one.")
    row_errors = table.schema.names[-1]
    if row_errors not in columns and _hides_a_failure(table, [name for name in columns if name in error_columns]):
        columns.append(row_errors)
    return replace(table, selected=tuple(columns))


def _hides_a_failure(table: Table, error_columns: list[str]) -> bool:
    for partition in table.partitions(error_columns):
        failed = [index for index in partition.failures if partition.status(index) is Status.FAILED]
        errors = [partition.values(name) for name in error_columns] if failed else []
        if not all(any(column[index] not in (None, str(EMPTY)) for column in errors) for index in failed):
            return True
    return False
