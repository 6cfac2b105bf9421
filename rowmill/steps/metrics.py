"""The job's `metrics`: SQL aggregates over all of the output's rows."""

import math
import uuid
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util import jsontext, sql
from rowmill.data import Table
from rowmill.data.cells import to_python
from rowmill.data.compact import with_small_dictionaries
from rowmill.errors import BadJob
from rowmill.steps.expression import Expression, has_untyped_column, with_plain_numbers
from rowmill.steps.syntax import cause_of

_MOST_BYTES = 100_000


class Metrics:
    def __init__(self, metrics: dict[str, str], input_name: str, scratch: Path) -> None:
        self._scratch = scratch
        self._metrics = {
            name: Expression(text, f"metrics.{name}", input_name, scratch) for name, text in metrics.items()
        }

    @property
    def wanted_columns(self) -> list[str]:
        return [name for metric in self._metrics.values() for name in metric.names]

    def compute(self, table: Table) -> dict[str, Any]:
        """As JSON values. One that is not a finite number, such as the mean of no rows, is None."""
        if not self._metrics:
            return {}
        schema = table.schema
        columns = list(
            dict.fromkeys(one for metric in self._metrics.values() for one in metric.columns(schema).values())
        )
        file = self._copy(table, columns)
        with sql.connect_without_files(self._scratch, but=file) as database:
            rows = database.read_parquet(sql.literal_path(file))
            values = {name: _compute(metric, rows, columns, schema) for name, metric in self._metrics.items()}
        file.unlink()
        return values

    def _copy(self, table: Table, columns: list[str]) -> Path:
        """The columns, named by their numbers. A last one is there for a job that only counts rows."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        file, schema = self._scratch / f"metrics-{uuid.uuid4().hex}.parquet", table.schema
        types = [*(schema.field(name).type for name in columns), pa.bool_()]
        numbered = pa.schema([(f"c{number}", kind) for number, kind in enumerate(types)])
        with pq.ParquetWriter(file, numbered, **sql.PLAIN_PARQUET) as writer:
            for partition in table.partitions(columns):
                arrays = [*partition.arrow().columns, pa.nulls(len(partition), pa.bool_())]
                writer.write_table(with_small_dictionaries(pa.table(arrays, schema=numbered)))
        return file


def _compute(metric: Expression, rows: duckdb.DuckDBPyRelation, columns: list[str], schema: pa.Schema) -> Any:
    sources = metric.columns(schema)
    arguments = pa.schema([schema.field(column).with_name(name) for name, column in sources.items()])
    if sources:
        rows = rows.select(
            *(duckdb.ColumnExpression(f"c{columns.index(one)}").alias(name) for name, one in sources.items())
        )

    def query(text: str) -> duckdb.DuckDBPyRelation:
        # Beside count(*), anything that is not an aggregate is refused.
        relation = rows.query("output", f"SELECT {text} AS value, count(*) FROM output")
        assert relation is not None
        return relation

    text = f"(\n{metric.text}\n)"
    try:
        bound = query(with_plain_numbers(text, str(query(text).types[0]), arguments))
    except duckdb.Error as error:
        if has_untyped_column(arguments, sources):
            return None
        raise metric.unfit(error, schema) from None
    try:
        values = to_python(bound.to_arrow_table()["value"])
    except duckdb.Error as error:
        raise BadJob(
            f"{metric.field}: {metric} cannot be computed: {cause_of(error)}. Allow for such values, as with "
            "try_cast, and run again: the answers are stored."
        ) from None
    if len(values) != 1 or len(spelled := jsontext.dumps(_finite(values[0]))) > _MOST_BYTES:
        raise BadJob(f"{metric.field}: {metric} gives too much for a manifest. Sum it up further, and run again.")
    return jsontext.loads(spelled)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
