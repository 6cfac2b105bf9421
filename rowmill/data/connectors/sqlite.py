"""SQLite, in which each cell has a type of its own."""

import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util.files import Location
from rowmill.data.connectors.base import rows_at_once
from rowmill.data.connectors.column_types import common_scalar, refuse_names_alike
from rowmill.data.connectors.sql import Cursor, SqlTable, quoted
from rowmill.data.readers.base import refuse_repeated
from rowmill.errors import InputRefused

_WAIT_FOR_WRITERS_MS = 60_000
# Each type's Arrow type, and a value of it.
_TYPES = {
    "integer": (pa.int64(), "0"),
    "real": (pa.float64(), "0.0"),
    "text": (pa.string(), "''"),
    "blob": (pa.binary(), "x''"),
}


class Sqlite(SqlTable):
    driver = "adbc_driver_sqlite"

    def __init__(self, file: Location, table: str | None, query: str | None) -> None:
        super().__init__(table, query)
        self.file = file

    @property
    def database(self) -> str:
        return os.path.realpath(self.file.path)

    def folder(self) -> Location:
        return self.file.parent

    def stand_in(self, store: Location | None) -> Location:
        return (self.file.parent / f"{self.file.name}.{quote(self.name, safe='')}").as_private_as(self.file)

    def refuse_unwritable(self) -> None:
        self._adbc()
        if os.path.exists(self.file.path):  # Connecting would make it.
            super().refuse_unwritable()

    def refuse_names(self, names: list[str]) -> None:
        refuse_names_alike(names, self.url)

    def _connect(self, *, writes: bool) -> Any:
        from adbc_driver_sqlite import dbapi

        if not writes and not os.path.isfile(self.file.path):
            raise InputRefused(f"{self.file}: there is no such file. Check the path of input.")
        connection = dbapi.connect(f"file:{quote(self.file.path)}?mode={'rwc' if writes else 'ro'}")
        with connection.cursor() as cursor:
            cursor.execute(f"pragma busy_timeout = {_WAIT_FOR_WRITERS_MS}")
        return connection

    def _batches(self, cursor: Cursor, select: str) -> Iterator[pa.RecordBatch]:
        """The driver takes a column's type from its first rows, and integer if they are null. So it gets one type."""
        names = cursor.execute(f"select * from ({select}) limit 0").fetch_arrow_table().column_names
        refuse_repeated([name.removesuffix(":1") for name in names], self.url)  # SQLite's name for a repeat.
        types, row_bytes = _survey(cursor, select, names)
        cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(rows_at_once(row_bytes))})
        schema = pa.schema({name: _TYPES[kind][0] for name, kind in types.items()})
        yield pa.RecordBatch.from_pylist([], schema)
        values = [f"ifnull(cast({quoted(name)} as {kind}), {_TYPES[kind][1]})" for name, kind in types.items()]
        nulls = [f"{quoted(name)} is null" for name in names]
        for batch in cursor.execute(f"select {', '.join(values + nulls)} from ({select})").fetch_record_batch():
            pairs = zip(batch.columns[: len(names)], batch.columns[len(names) :], strict=True)
            if len(batch):
                yield pa.record_batch([pc.if_else(null.cast(pa.bool_()), None, cells) for cells, null in pairs], schema)

    def _table_names(self, cursor: Cursor) -> list[str]:
        found = "select name from sqlite_schema where type in ('table', 'view') and name not like 'sqlite%' order by 1"
        return [name for (name,) in cursor.execute(found).fetchall()]

    def _own_type(self, kind: pa.DataType) -> pa.DataType:
        own = common_scalar(kind) or pa.string()
        if pa.types.is_integer(own) or pa.types.is_boolean(own):
            return pa.int64()
        return pa.float64() if pa.types.is_floating(own) else own if own == pa.binary() else pa.string()

    def _columns(self, cursor: Cursor, table: str) -> dict[str, str]:
        schema, dot, name = table.rpartition('"."')
        pragma = f'pragma {schema}".table_info("{name})' if dot else f"pragma table_info({table})"
        return {name: kind.upper() for _, name, kind, *_ in cursor.execute(pragma).fetchall()}

    def _lock(self, cursor: Cursor) -> None:
        # A transaction that has read may not wait for its turn to write, so this one starts with a write.
        cursor.execute(f"create table main.{quoted('rowmill lock')} (id)")
        cursor.execute(f"drop table main.{quoted('rowmill lock')}")


def _survey(cursor: Cursor, select: str, names: list[str]) -> tuple[dict[str, str], float]:
    """Each column's type, and the size of an average row."""

    def found(name: str) -> str:
        is_wide = f"typeof({name}) = 'integer' and {name} not between {-(2**53)} and {2**53}"
        return f"ifnull(group_concat(distinct iif({is_wide}, 'wide', typeof({name}))), '')"

    columns = [
        *map(found, map(quoted, names)),
        *(f"total(length({quoted(name)})) / max(count(*), 1)" for name in names),
    ]
    [row] = cursor.execute(f"select {', '.join(columns)} from ({select})").fetchall()
    types = {name: _common(set(kinds.split(",")) - {"null", ""}) for name, kinds in zip(names, row, strict=False)}
    return types, sum(row[len(names) :])


def _common(kinds: set[str]) -> str:
    """The first of integer, real, text and blob that holds them all."""
    if kinds and kinds <= {"integer", "wide"}:
        return "integer"
    if kinds and kinds <= {"integer", "real"}:
        return "real"
    return "blob" if "blob" in kinds else "text"
