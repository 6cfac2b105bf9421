"""Delta Lake tables, through the deltalake package."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rowmill._util.files import Location
from rowmill._util.secrets import redact
from rowmill.data.connectors.base import TableInput, TableOutput, cause_of, empty_batch, rows_at_once
from rowmill.data.connectors.column_types import common_scalar, converted, refuse_names_alike
from rowmill.data.connectors.delta_options import delta_options
from rowmill.data.layouts import DELTA, layout_of
from rowmill.data.schema import is_list, leaves, with_leaves
from rowmill.data.table import Table
from rowmill.errors import BadJob, InputRefused, StorageError, require

if TYPE_CHECKING:
    from deltalake import DeltaTable

_USUAL_COMPRESSION = 4
_ROWS_IF_UNKNOWN = 10_000
_WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}


@dataclass
class DeltaLake(TableInput, TableOutput):
    options = ("format", "version")
    kind = "a Delta table"

    location: Location
    written: str = field(repr=False)
    """The job's path or URL. fsspec leaves an Azure account out of `location`."""
    storage_options: Mapping[str, Any] = field(repr=False)
    version: str | int | None = None

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def url(self) -> str:
        return self.location.url

    def read(self, limit: int | None) -> Generator[pa.RecordBatch, None, None]:
        self._require()
        from deltalake import QueryBuilder

        options = self._options()
        if not str(self.version or 0).isdecimal():
            raise BadJob(f"input_options.version: a Delta table's version is a number, and {self.version} is none.")
        try:
            table = self._open(options, None if self.version is None else int(self.version))
            self.version = table.version()
            stream = QueryBuilder(_scan_settings(table)).register("input", table).execute("select * from input")
            with pa.RecordBatchReader.from_stream(stream) as batches:
                schema = pa.schema({one.name: with_leaves(one.type, _without_views) for one in batches.schema})
                yield empty_batch(schema)
                yield from (batch.cast(schema) for batch in batches)
        except Exception as error:  # deltalake raises plain Exceptions too.
            remedy = "Check input_options.version and storage_options, and that none of its files were removed."
            cause = f"the Delta table cannot be read: {cause_of(error)}"
            raise InputRefused(redact(f"{self.location}: {cause}. {remedy}")) from error

    def refuse_unwritable(self) -> None:
        self._require()
        options = self._options()
        try:
            table = self._existing(options)
        except Exception as error:
            raise self._unwritable(cause_of(error)) from error
        properties = table.metadata().configuration if table else {}
        if properties.get("delta.appendOnly", "false").lower() == "true":
            raise self._unwritable("the table is append-only, and a run replaces its rows")
        if properties.get("delta.columnMapping.mode", "none").lower() != "none":
            raise self._unwritable("the table has column mapping, and deltalake cannot replace such a schema")

    def refuse_names(self, names: list[str]) -> None:
        refuse_names_alike(names, str(self.location))

    def replace(self, rows: Table) -> int:
        from deltalake import write_deltalake

        options = self._options()
        try:
            table = self._existing(options)
            kept = [name for name in table.metadata().partition_columns if name in rows.schema.names] if table else []
            write_deltalake(
                table or self._uri,
                converted(rows, _own_type),
                mode="overwrite",
                schema_mode="overwrite",
                partition_by=kept,
                storage_options=options,
            )
            return int((table or self._open(options)).version())
        except Exception as error:
            raise self._unwritable(cause_of(error)) from error

    @property
    def _uri(self) -> str:
        return self.location.path if self.location.is_local else self.written.rstrip("/")

    def _require(self) -> None:
        require(f"The Delta table {self.location}", "delta", "deltalake")

    def _options(self) -> dict[str, str] | None:
        return None if self.location.is_local else delta_options(self.written, self.storage_options)

    def _open(self, options: dict[str, str] | None, version: int | None = None) -> "DeltaTable":
        from deltalake import DeltaTable

        return DeltaTable(self._uri, version, options)

    def _existing(self, options: dict[str, str] | None) -> "DeltaTable | None":
        from deltalake import DeltaTable

        # A run that was killed before its first commit may leave a log with nothing in it.
        is_there = layout_of(self.location) == DELTA and DeltaTable.is_deltatable(self._uri, options)
        return self._open(options) if is_there else None

    def _unwritable(self, cause: str) -> StorageError:
        remedy = "Correct that, or set output to another place. Stored answers are kept."
        return StorageError(redact(f"{self.location}: cannot write the Delta table: {cause}. {remedy}"))


def _scan_settings(table: "DeltaTable") -> dict[str, str]:
    """`DeltaTable.scan()` takes none. With more than one partition, the rows come in another order each time."""
    files = pa.table(table.get_add_actions()).select(["size_bytes", "num_records"]).to_pylist()
    stored = sum(file["size_bytes"] for file in files) / max(
        1, sum(file["num_records"] or _ROWS_IF_UNKNOWN for file in files)
    )
    rows = rows_at_once(stored * _USUAL_COMPRESSION)
    return {"datafusion.execution.target_partitions": "1", "datafusion.execution.batch_size": str(rows)}


def _without_views(kind: pa.DataType) -> pa.DataType:
    """The scan gives views, which pandas and datasets handle badly."""
    return _WITHOUT_VIEWS.get(kind, kind)


def _own_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _own_type(kind.value_type)
    if is_list(kind) or pa.types.is_struct(kind) or pa.types.is_map(kind):
        nested = with_leaves(kind, lambda leaf: common_scalar(leaf) or pa.null())
        return pa.string() if pa.null() in leaves(nested) else nested
    return common_scalar(kind) or pa.string()
