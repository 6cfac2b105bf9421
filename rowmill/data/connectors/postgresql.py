"""PostgreSQL."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util.files import Location
from rowmill._util.secrets import reveal
from rowmill.data.connectors.column_types import common_scalar
from rowmill.data.connectors.sql import STAGING, Cursor, SqlTable, quoted
from rowmill.data.readers.base import refuse_repeated
from rowmill.data.schema import JSON, is_list
from rowmill.errors import BadJob, InputRefused

_LONGEST_NAME = 63
_USUAL = {"application_name": "rowmill", "connect_timeout": 30}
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
        for name in (*self._name_parts, *names):
            if not 0 < len(name.encode()) <= _LONGEST_NAME:
                cause = f"PostgreSQL takes names of 1 to {_LONGEST_NAME} bytes, and `{name}` is not one"
                raise BadJob(f"{self.url}: {cause}. Rename it, or leave the column out with select.")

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
        none = pa.record_batch([pa.nulls(0, field.type) for field in batches.schema], batches.schema)
        for batch in _at_least_one(batches, none):
            for (name, (_, cause)), is_misread in zip(tests.items(), batch.columns[len(schema) :], strict=True):
                if is_misread.true_count:
                    remedy = f"Read it with input_options.query, as {quoted(name)}::text or to_json({quoted(name)})."
                    raise InputRefused(f"{self.url}: the column {name} holds {cause}. {remedy}")
            yield pa.record_batch(list(map(_with_decimals, batch.columns[: len(schema)])), schema.names)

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

    def _obstacle(self, cursor: Cursor) -> str | None:
        is_table = "select relkind in ('r', 'p') from pg_class where oid = to_regclass($1)"
        if cursor.execute(is_table, [self._quoted_name]).fetchall() != [(True,)]:
            return "it is not a table"
        referring = "select conrelid::regclass::text from pg_constraint where confrelid = to_regclass($1)"
        if tables := cursor.execute(referring, [self._quoted_name]).fetchall():
            return f"a foreign key of {tables[0][0]} refers to it, and replacing its rows could delete rows there"
        return None


def _selected(field: pa.Field) -> str:
    """The driver gives money in cents, and a type that it does not know, such as inet or vector, as raw bytes."""
    if (field.metadata or {}).get(b"POSTGRESQL:type") == b"money":
        return f"{quoted(field.name)}::numeric"
    if _is_numeric(field.type) or not _has_unknown_type(field.type):
        return quoted(field.name)
    return f"to_jsonb({quoted(field.name)})" if field.type.num_fields else f"{quoted(field.name)}::text"


def _test_for_misreading(field: pa.Field) -> tuple[str, str] | None:
    """A condition that is true of the values which the driver would give as others, and what they are."""
    if pa.types.is_list(field.type) and not _has_unknown_type(field.type):
        return f"array_ndims({quoted(field.name)}) > 1", "arrays of several dimensions"
    if pa.types.is_timestamp(field.type) or pa.types.is_date(field.type):
        return f"not isfinite({quoted(field.name)})", "infinity"
    return None


def _has_unknown_type(kind: pa.DataType) -> bool:
    return "arrow.opaque" in str(kind)


def _is_numeric(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind.type_name == "numeric"


def _with_decimals(cells: pa.Array) -> pa.Array:
    """The driver gives numeric as text. It stays so where no decimal holds it, as for NaN."""
    if not _is_numeric(cells.type):
        return cells
    parts = pc.extract_regex(cells.storage, r"^-?(?P<whole>\d+)\.?(?P<fraction>\d*)$")
    whole, scale = (pc.max(pc.utf8_length(digits)).as_py() or 0 for digits in parts.flatten())
    if parts.null_count > cells.null_count or whole + scale > _MOST_DIGITS:
        return cells.storage
    return cells.storage.cast(pa.decimal128(min(_MOST_DIGITS, max(whole, _LEAST_WHOLE_DIGITS) + scale), scale))


def _at_least_one(batches: pa.RecordBatchReader, none: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    yield next(batches, none)
    yield from batches
