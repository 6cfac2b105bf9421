"""A table or a query in a database, through ADBC. What differs between databases is in their own files."""

import logging
import re
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pyarrow as pa

from rowmill._util.files import Location
from rowmill._util.secrets import redact
from rowmill.data.connectors.base import TableInput, TableOutput, cause_of
from rowmill.data.connectors.column_types import converted
from rowmill.data.table import Table
from rowmill.errors import BadJob, InputRefused, StorageError, require

log = logging.getLogger(__name__)

Cursor = Any
STAGING = "rowmill_new_rows"
"""A temporary table. The slow part of publishing fills it, and holds up nobody."""
_NAME = re.compile(r'"((?:[^"]|"")+)"|([^.]+)')
# Possessive, or a comment of many dashes could be cut into comments in ever more ways.
_LAST_SEMICOLON = re.compile(r";[;\s]*(--[^\n']*+\s*+)*\Z")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class SqlTable(TableInput, TableOutput):
    options = ("table", "query")
    kind = "a database"
    driver: ClassVar[str]

    def __init__(self, table: str | None, query: str | None) -> None:
        self.table, self.query = table, query
        self.input: SqlTable | None = None
        """Of an output: the job's input, if that is in a database too."""

    @property
    @abstractmethod
    def database(self) -> str:
        """Its path or URL without credentials."""

    @abstractmethod
    def stand_in(self, store: Location | None) -> Location:
        """A path for the output, beside which its manifest, its report and its sample go."""

    @abstractmethod
    def _connect(self, *, writes: bool) -> Any: ...

    @abstractmethod
    def _batches(self, cursor: Cursor, select: str) -> Iterator[pa.RecordBatch]: ...

    @abstractmethod
    def _table_names(self, cursor: Cursor) -> list[str]: ...

    @abstractmethod
    def _own_type(self, kind: pa.DataType) -> pa.DataType: ...

    @abstractmethod
    def _columns(self, cursor: Cursor, table: str) -> dict[str, str]:
        """Each one's type. Empty if there is no such table."""

    @abstractmethod
    def _tables_read(self, cursor: Cursor, select: str) -> set[str]:
        """Those that the database would open, through views too. Each is named the same from any connection."""

    @abstractmethod
    def _is_there(self) -> bool:
        """Whether the database is, so that connecting makes none."""

    def _stage(self, cursor: Cursor, rows: pa.RecordBatchReader) -> None:
        cursor.adbc_ingest(STAGING, rows, temporary=True)

    def _lock(self, cursor: Cursor) -> None:
        """Keeps other writers out until the transaction ends."""

    @abstractmethod
    def _obstacle(self, cursor: Cursor, *, to_drop: bool) -> str | None:
        """Why the table that is there must not be emptied, or dropped."""

    @property
    def name(self) -> str:
        return self.table or "query"

    @property
    def url(self) -> str:
        return f"{self.database}#{self.table}" if self.table else self.database

    def read(self, limit: int | None) -> Generator[pa.RecordBatch, None, None]:
        adbc = self._adbc()
        try:
            with self._transaction(writes=False) as cursor:
                if not (self.query or (self.table and self._columns(cursor, self._quoted_name))):
                    raise self._which_table(self._table_names(cursor))
                yield from self._batches(cursor, self._select + (f" limit {limit}" if limit else ""))
        except (adbc.Error, pa.ArrowException, OSError) as error:
            remedy = f"Check the address, the credentials and input_options.{'query' if self.query else 'table'}."
            raise InputRefused(redact(f"{self.url}: cannot read: {cause_of(error)}. {remedy}")) from error

    def refuse_unwritable(self) -> None:
        self._adbc()
        if not self._is_there():
            return
        with self._writing() as cursor:
            self._stage(cursor, pa.table({"id": [0]}).to_reader())
            if self._columns(cursor, self._quoted_name):
                self._refuse_obstacle(cursor, to_drop=False)
                cursor.execute(f"delete from {self._quoted_name} where false")
            else:
                cursor.execute(f"create table {self._quoted_name} (id integer)")

    def refuse_names(self, names: list[str]) -> None:
        if self._name_parts[-1].lower() == STAGING or self._name_parts[:-1] in (["temp"], ["pg_temp"]):
            raise BadJob(f"output_options.table: {self.table} would be a temporary table. Name another.")

    def rehearse(self, names: list[str] | None) -> None:
        self.refuse_names(names or [])
        if not self._is_there():
            return
        with self._writing() as cursor:
            if not (old := self._columns(cursor, self._quoted_name)):
                return
            self._refuse_obstacle(cursor, to_drop=names is not None and set(names) != set(old))
            if self.input and type(self.input) is type(self):
                with self.input._transaction(writes=False) as reading:
                    read = self.input._tables_read(reading, self.input._select)
                if read & self._tables_read(cursor, self._select):
                    raise BadJob(f"output: {self.url} would be replaced, and the input reads it. Name another table.")

    def replace(self, rows: Table) -> None:
        with self._writing() as cursor:
            self._stage(cursor, converted(rows, self._own_type))
            new = self._columns(cursor, STAGING)
            self._lock(cursor)
            old = self._columns(cursor, self._quoted_name)
            # A column with no values has no type of its own.
            untyped = {field.name for field in rows.schema if field.type == pa.null()}
            new |= {name: old[name] for name in untyped & old.keys()}
            if old:
                self._refuse_obstacle(cursor, to_drop=old != new)
            if old == new:  # Its indexes, grants and views stay, and readers do not wait.
                cursor.execute(f"delete from {self._quoted_name}")
            else:
                cursor.execute(f"drop table if exists {self._quoted_name}")
                columns = ", ".join(f"{quoted(name)} {kind}" for name, kind in new.items())
                cursor.execute(f"create table {self._quoted_name} ({columns})")
            names = ", ".join(map(quoted, new))
            values = ", ".join("null" if name in untyped else quoted(name) for name in new)
            cursor.execute(f"insert into {self._quoted_name} ({names}) select {values} from {STAGING}")
            cursor.connection.commit()
        if old and old != new:
            differing = ", ".join(dict.fromkeys(name for name in (*old, *new) if old.get(name) != new.get(name)))
            log.warning("%s was made anew, with no indexes or grants: its columns differed in %s.", self.url, differing)

    @property
    def _name_parts(self) -> list[str]:
        """A name is taken as it is written, in its own case. One with a dot in it goes in double quotes."""
        return [inside.replace('""', '"') or bare for inside, bare in _NAME.findall(self.table or "")]

    @property
    def _select(self) -> str:
        # On lines of its own, since it may end with a comment.
        source = f"(\n{_LAST_SEMICOLON.sub('', self.query)}\n) as query" if self.query else self._quoted_name
        return f"select * from {source}"

    @property
    def _quoted_name(self) -> str:
        return ".".join(map(quoted, self._name_parts))

    def _adbc(self) -> Any:
        require(self.database, "sql", "adbc_driver_manager", self.driver)
        import adbc_driver_manager

        return adbc_driver_manager

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[Cursor]:
        """What is not committed in it is rolled back."""
        with self._connect(writes=writes) as connection, connection.cursor() as cursor:
            yield cursor

    @contextmanager
    def _writing(self) -> Iterator[Cursor]:
        adbc = self._adbc()
        try:
            with self._transaction(writes=True) as cursor:
                yield cursor
        except (adbc.Error, pa.ArrowException) as error:
            raise self._unwritable(cause_of(error)) from error

    def _refuse_obstacle(self, cursor: Cursor, *, to_drop: bool) -> None:
        if obstacle := self._obstacle(cursor, to_drop=to_drop):
            raise self._unwritable(obstacle)

    def _unwritable(self, cause: str) -> StorageError:
        remedy = "Correct that, or name another output. The table is as it was, and stored answers are kept."
        return StorageError(redact(f"{self.url}: cannot write: {cause}. {remedy}"))

    def _which_table(self, names: list[str]) -> InputRefused | BadJob:
        shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        known = f"Its tables are {shown}." if names else "It has no tables."
        if self.table:
            return InputRefused(f"{self.database}: there is no table {self.table}. {known} Set input_options.table.")
        return BadJob(f"{self.database} is a database. {known} Set input_options.table or input_options.query.")
