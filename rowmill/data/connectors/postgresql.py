"""PostgreSQL."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util.files import Location
from rowmill._util.secrets import reveal
from rowmill.data.connectors.base import empty_batch
from rowmill.data.connectors.column_types import common_scalar
from rowmill.data.connectors.sql import STAGING, Cursor, SqlTable, quoted
from rowmill.data.readers.base import refuse_repeated
from rowmill.data.schema import JSON, is_list
from rowmill.errors import BadJob, InputRefused

_LONGEST_NAME = 63
_USUAL = {"application_name": "rowmill", "connect_timeout": 30, "client_encoding": "utf8"}
# The driver would give cents, a signed number, and three numbers.
_CASTS = {"money": "numeric", "oid": "bigint", "interval": "text"}
_MOST_DIGITS = 38
# So that a column of prices has the same type whatever today's largest is.
_LEAST_WHOLE_DIGITS = 18


class PostgreSql(SqlTable):
    driver = "adbc_driver_postgresql"

    def __init__(self, url: str, parameters: Mapping[str, Any], table: str | None, query: str | None) -> None:
        super().__init__(table, query)
        self._url, self._parameters = url, dict(parameters)

    @property
    def database(self) -> str:
        address = urlsplit(self._url)
        given = dict(parse_qsl(address.query)) | self._parameters
        host = given.get("host") or address.netloc.rpartition("@")[2].removesuffix(":5432")
        port = f":{given['port']}" if str(given.get("port", 5432)) != "5432" else ""
        return f"postgresql://{host}{port}/{given.get('dbname') or unquote(address.path.strip('/'))}"

    def stand_in(self, store: Location | None) -> Location:
        assert store is not None
        server, _, database = self.database.removeprefix("postgresql://").rpartition("/")
        return store / "outputs" / quote(server.replace(":", "-") or "local", "") / quote(f"{database}.{self.name}", "")

    def refuse_names(self, names: list[str]) -> None:
        super().refuse_names(names)
        for name in (*self._name_parts, *names):
            if not 0 < len(name.encode()) <= _LONGEST_NAME:
                cause = f"PostgreSQL takes names of 1 to {_LONGEST_NAME} bytes, and `{name}` is not one"
                raise BadJob(f"{self.url}: {cause}. Rename it, or leave the column out with select.")

    def _is_there(self) -> bool:
        return True

    def _connect(self, *, writes: bool) -> Any:
        from adbc_driver_postgresql import dbapi

        address, _, written = self._url.partition("?")
        parameters = (urlencode(_USUAL), written, urlencode(reveal(self._parameters), quote_via=quote))
        connection = dbapi.connect(f"{address}?{'&'.join(filter(None, parameters))}")  # Of repeats, the last counts.
        if not writes:
            with connection.cursor() as cursor:
                cursor.execute("set transaction read only")
        return connection

    def _batches(self, cursor: Cursor, select: str) -> Iterator[pa.RecordBatch]:
        schema = cursor.adbc_execute_schema(select)
        refuse_repeated(schema.names, self.url)
        tests = {field.name: test for field in schema if (test := _test_for_misreading(field))}
        columns = [*map(_selected, schema), *(condition for condition, _ in tests.values())]
        batches = cursor.execute(f"select {', '.join(columns)} from ({select}) as input").fetch_record_batch()
        for batch in _at_least_one(batches):
            for (name, (_, cause)), is_misread in zip(tests.items(), batch.columns[len(schema) :], strict=True):
                if is_misread.true_count:
                    raise self._unreadable(name, cause)
            yield pa.record_batch(list(map(self._with_decimals, schema.names, batch.columns)), schema.names)

    def _with_decimals(self, name: str, cells: pa.Array) -> pa.Array:
        """The driver gives numeric as text."""
        if not _is_numeric(cells.type):
            return cells
        parts = pc.extract_regex(cells.storage, r"^-?(?P<whole>\d+)\.?(?P<fraction>\d*)$")
        whole, scale = (pc.max(pc.utf8_length(digits)).as_py() or 0 for digits in parts.flatten())
        if parts.null_count > cells.null_count or whole + scale > _MOST_DIGITS:
            raise self._unreadable(name, f"NaN, infinity or a number of more than {_MOST_DIGITS} digits")
        return cells.storage.cast(pa.decimal128(min(_MOST_DIGITS, max(whole, _LEAST_WHOLE_DIGITS) + scale), scale))

    def _unreadable(self, name: str, cause: str) -> InputRefused:
        remedy = f"Read it with input_options.query, under a cast such as {quoted(name)}::text."
        return InputRefused(f"{self.url}: the column {name} holds {cause}. {remedy}")

    def _table_names(self, cursor: Cursor) -> list[str]:
        found = """select case table_schema when current_schema then '' else table_schema || '.' end || table_name
            from information_schema.tables where table_schema not in ('pg_catalog', 'information_schema') order by 1"""
        return [name for (name,) in cursor.execute(found).fetchall()]

    def _own_type(self, kind: pa.DataType) -> pa.DataType:
        if kind in (JSON, pa.uuid(), pa.time64("us"), pa.month_day_nano_interval()):
            return kind
        if is_list(kind) and (item := common_scalar(kind.value_type)):
            return pa.list_(item)
        return JSON if kind.num_fields else common_scalar(kind) or pa.string()

    def _stage(self, cursor: Cursor, rows: pa.RecordBatchReader) -> None:
        super()._stage(cursor, rows)
        # Unlike json, jsonb can be compared and indexed.
        if changes := [f"alter {quoted(field.name)} type jsonb" for field in rows.schema if field.type == JSON]:
            cursor.execute(f"alter table {STAGING} {', '.join(changes)}")

    def _columns(self, cursor: Cursor, table: str) -> dict[str, str]:
        found = """select attname, format_type(atttypid, atttypmod) from pg_attribute
            where attrelid = to_regclass($1) and attnum > 0 and not attisdropped order by attnum"""
        return dict(cursor.execute(found, [table]).fetchall())

    def _lock(self, cursor: Cursor) -> None:
        # The first is for a table that is not there yet.
        cursor.execute(
            "select pg_advisory_xact_lock(hashtext($1))::text", [f"rowmill {self._name_parts[-1]}"]
        ).fetchall()
        if self._columns(cursor, self._quoted_name):
            cursor.execute(f"lock table {self._quoted_name} in exclusive mode")

    def _tables_read(self, cursor: Cursor, select: str) -> set[str]:
        cursor.adbc_execute_schema(select)  # Preparing it locks them, until the transaction ends.
        locked = """select concat_ws(' ', system_identifier, database, relation) from pg_locks, pg_control_system()
            where pid = pg_backend_pid() and relation >= 16384"""  # Lower ids are the catalog's.
        return {name for (name,) in cursor.execute(locked).fetchall()}

    def _obstacle(self, cursor: Cursor, *, to_drop: bool) -> str | None:
        is_table = "select relkind in ('r', 'p') from pg_class where oid = to_regclass($1)"
        if cursor.execute(is_table, [self._quoted_name]).fetchall() != [(True,)]:
            return "it is not a table"
        referring = "select conrelid::regclass::text from pg_constraint where confrelid = to_regclass($1)"
        if tables := cursor.execute(referring, [self._quoted_name]).fetchall():
            return f"a foreign key of {tables[0][0]} refers to it, and replacing its rows could delete rows there"
        views = """select ev_class::regclass::text from pg_depend join pg_rewrite on objid = pg_rewrite.oid
            where classid = 'pg_rewrite'::regclass and refobjid = to_regclass($1) and ev_class <> refobjid"""
        if to_drop and (found := cursor.execute(views, [self._quoted_name]).fetchall()):
            return f"its columns are not the output's, so it would be dropped, and the view {found[0][0]} needs it"
        return None


def _selected(field: pa.Field) -> str:
    """The driver gives a type that it does not know, such as inet or vector, as raw bytes."""
    name, own_type = quoted(field.name), _type_name(field)
    if own_type in _CASTS:
        return f"{name}::{_CASTS[own_type]}"
    if _is_read_as_json(field):
        return f"to_jsonb({name})"
    return f"{name}::text" if isinstance(field.type, pa.OpaqueType) and not _is_numeric(field.type) else name


def _is_read_as_json(field: pa.Field) -> bool:
    """A composite, or an array of anything but the plainest values."""
    is_cast = _type_name(field).removeprefix("_") in _CASTS
    if pa.types.is_list(field.type):
        item = field.type.value_type
        return is_cast or isinstance(item, pa.OpaqueType) or pa.types.is_temporal(item) or bool(item.num_fields)
    return bool(field.type.num_fields)


def _test_for_misreading(field: pa.Field) -> tuple[str, str] | None:
    """A condition that is true of the values which the driver would give as others, and what they are."""
    if pa.types.is_list(field.type) and not _is_read_as_json(field):
        return f"array_ndims({quoted(field.name)}) > 1", "arrays of several dimensions"
    if pa.types.is_timestamp(field.type) or pa.types.is_date(field.type):
        return f"not isfinite({quoted(field.name)})", "infinity"
    if pa.types.is_time(field.type):
        return f"{quoted(field.name)} = '24:00'", "the time 24:00"
    return None


def _type_name(field: pa.Field) -> str:
    """PostgreSQL's own. An array's is that of its items, after an underscore."""
    return (field.metadata or {}).get(b"POSTGRESQL:type", b"").decode()


def _is_numeric(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind.type_name == "numeric"


def _at_least_one(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    yield next(batches, empty_batch(batches.schema))
    yield from batches
