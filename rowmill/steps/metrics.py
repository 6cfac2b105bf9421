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
from rowmill.data.cells import no_rows, to_python
from rowmill.data.compact import with_small_dictionaries
from rowmill.errors import BadJob
from rowmill.steps.expression import Expression, may_fit_later, with_plain_numbers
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
        return {name: self._compute(metric, table) for name, metric in self._metrics.items()}

    def _compute(self, metric: Expression, table: Table) -> Any:
        """From a copy of its columns in a file, which DuckDB reads within its own memory limit."""
        schema = table.schema
        sources, file = metric.columns(schema), self._scratch / f"metric-{uuid.uuid4().hex}.parquet"
        self._scratch.mkdir(parents=True, exist_ok=True)
        arguments = metric.arguments(no_rows(schema), sources).schema
        with pq.ParquetWriter(file, arguments, **sql.PLAIN_PARQUET) as writer:
            for partition in table.partitions(list(sources.values())):
                writer.write_table(with_small_dictionaries(metric.arguments(partition.arrow(), sources)))
        try:
            with metric.connect(readable=file) as database:
                return _aggregate(metric, database.read_parquet(sql.literal_path(file)), arguments, schema)
        finally:
            file.unlink()


def _aggregate(metric: Expression, rows: duckdb.DuckDBPyRelation, arguments: pa.Schema, schema: pa.Schema) -> Any:
    def query(text: str) -> duckdb.DuckDBPyRelation:
        # Beside count(*), anything that is not an aggregate is refused.
        relation = rows.query("output", f"SELECT {text} AS value, count(*) FROM output")
        assert relation is not None
        return relation

    text = f"(\n{metric.text}\n)"
    try:
        bound = query(with_plain_numbers(text, str(query(text).types[0]), arguments))
    except duckdb.Error as error:
        if may_fit_later(error, arguments):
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
