"""SQLite, in which each cell has a type of its own."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util.files import Location
from rowmill.data.connectors.base import empty_batch, rows_at_once
from rowmill.data.connectors.column_types import common_scalar, refuse_names_alike
from rowmill.data.connectors.sql import Cursor, SqlTable, quoted
from rowmill.data.readers.base import refuse_repeated
from rowmill.errors import InputRefused

_WAIT_FOR_WRITERS_MS = 60_000
_BATCH_ROWS = "adbc.sqlite.query.batch_rows"
_OTHER_TYPE = 2
# Each type's Arrow type, and a value of it.
_TYPES = {
    "null": (pa.null(), "null"),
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

    def refuse_names(self, names: list[str]) -> None:
        super().refuse_names(names)
        refuse_names_alike(names, self.url)

    def _is_there(self) -> bool:
        return os.path.exists(self.file.path)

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
        columns, row_bytes = _survey(cursor, select, names)
        cursor.adbc_statement.set_options(**{_BATCH_ROWS: str(rows_at_once(row_bytes))})
        schema = pa.schema({column.name: column.arrow_type for column in columns})
        yield empty_batch(schema)
        selected = ", ".join(f"{column.value}, {column.state}" for column in columns)
        for batch in cursor.execute(f"select {selected} from ({select})").fetch_record_batch():
            values, states = batch.columns[::2], batch.columns[1::2]
            if any(pc.max(state).as_py() == _OTHER_TYPE for state in states):
                cause = "the query gave values of other types when it ran again, as one with random() can"
                raise InputRefused(f"{self.url}: {cause}. Save its rows as a table, and read that.")
            if len(batch):
                yield pa.record_batch(list(map(_with_nulls, schema.types, values, states)), schema)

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

    def _tables_read(self, cursor: Cursor, select: str) -> set[str]:
        tables = dict(cursor.execute("select rootpage, tbl_name from sqlite_schema").fetchall())
        # In one batch, since the driver fails on a later one with other types.
        cursor.adbc_statement.set_options(**{_BATCH_ROWS: "1000000"})
        program = cursor.execute(f"explain {select}").fetchall()
        pages = [page for _, operation, _, page, *_ in program if operation in ("OpenRead", "ReopenIdx")]
        file = os.stat(self.file.path)
        return {f"{file.st_dev} {file.st_ino} {tables[page]}" for page in pages if page in tables}

    def _obstacle(self, cursor: Cursor, *, to_drop: bool) -> str | None:
        return None  # SQLite refuses to delete from a view, and by default follows no foreign key.

    def _lock(self, cursor: Cursor) -> None:
        # A transaction that has read may not wait for its turn to write, so this one starts with a write.
        cursor.execute(f"create table main.{quoted('rowmill lock')} (id)")
        cursor.execute(f"drop table main.{quoted('rowmill lock')}")


@dataclass(frozen=True)
class _Column:
    name: str
    found: frozenset[str]
    """The types of its values. `wide` is an integer that no real holds."""

    @property
    def type(self) -> str:
        """The first that holds them all."""
        if not self.found:
            return "null"
        if self.found <= {"integer", "wide"}:
            return "integer"
        if self.found <= {"integer", "real"}:
            return "real"
        return "blob" if "blob" in self.found else "text"

    @property
    def arrow_type(self) -> pa.DataType:
        return _TYPES[self.type][0]

    @property
    def value(self) -> str:
        """SQL that is never null, and always of the one type."""
        return f"ifnull(cast({quoted(self.name)} as {self.type}), {_TYPES[self.type][1]})" if self.found else "0"

    @property
    def state(self) -> str:
        """SQL that gives 0 for a value, 1 for a null, or else _OTHER_TYPE."""
        expected = "".join(f" when '{kind}' then 0" for kind in self.found)
        return f"case {_type_of(self.name)} when 'null' then 1{expected} else {_OTHER_TYPE} end"


def _type_of(name: str) -> str:
    cell = quoted(name)
    return f"iif(typeof({cell}) = 'integer' and {cell} not between {-(2**53)} and {2**53}, 'wide', typeof({cell}))"


def _survey(cursor: Cursor, select: str, names: list[str]) -> tuple[list[_Column], float]:
    """The columns, and the size of an average row."""
    questions = (
        f"ifnull(group_concat(distinct {_type_of(name)}), 'null'), total(length({quoted(name)})) / max(count(*), 1)"
        for name in names
    )
    [row] = cursor.execute(f"select {', '.join(questions)} from ({select})").fetchall()
    found = (frozenset(kinds.split(",")) - {"null"} for kinds in row[::2])
    return list(map(_Column, names, found)), sum(row[1::2])


def _with_nulls(kind: pa.DataType, values: pa.Array, states: pa.Array) -> pa.Array:
    return pa.nulls(len(values)) if kind == pa.null() else pc.if_else(states.cast(pa.bool_()), None, values)
