"""A SQL expression over a table's rows. DuckDB gets only the columns that it names, and no file."""

import re
from functools import cached_property
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from rowmill._util import jsontext, sql
from rowmill.data import JSON, Partition, match_column
from rowmill.data.cells import in_one_piece, no_rows, to_python
from rowmill.data.schema import is_list, leaves
from rowmill.errors import BadJob, InputRefused, did_you_mean
from rowmill.steps.syntax import cause_of, columns_in
from rowmill.types import Failure

# DuckDB says why only when it is given the one row, which takes milliseconds.
_MOST_EXPLAINED = 100


class Expression:
    """Raises BadJob for a mistake that shows without the table."""

    def __init__(self, text: str, field: str, input_name: str, scratch: Path) -> None:
        self.text, self.field = text, field
        self._input_name = input_name
        self._scratch = scratch
        with sql.connect_without_files(scratch) as database:
            self.names = columns_in(text, field, database)

    def __str__(self) -> str:
        return " ".join(self.text.split())

    def columns(self, schema: pa.Schema) -> dict[str, str]:
        """The table's spelling of each of `names`. Raises InputRefused."""
        found: dict[str, str] = {}
        for name in self.names:
            if (column := match_column(name, schema.names)) is None:
                quotes = f" For text, write '{name}'." if f'"{name}"' in self.text or "'" not in self.text else ""
                hint = did_you_mean(name, schema.names) or f" Name one of them.{quotes}"
                cause = f"{self.field} uses {name}, but the columns are {', '.join(schema.names)}"
                raise InputRefused(f"{self._input_name}: {cause}.{hint}")
            if twin := [other for other in found if other.lower() == name.lower()]:
                if found[twin[0]] != column:
                    raise BadJob(f"{self.field}: SQL cannot tell {twin[0]} from {name}. Rename one of the columns.")
            else:
                found[name] = column
        return found

    def arguments(self, rows: pa.Table, sources: dict[str, str]) -> pa.Table:
        """The columns as DuckDB gets them. `sources` is what `columns` gave."""
        columns = {name: rows[column] for name, column in sources.items()}
        for name, cells in columns.items():
            # A column is JSON when its cells are of several types. As JSON, the text A1 would be "A1", with quotes.
            is_entered = re.search(rf"""{re.escape(name)}"?\s*[.\[]""", self.text, re.IGNORECASE)
            if cells.type == JSON and not is_entered:
                columns[name] = pa.array(map(_as_text, to_python(cells)), pa.string())
        return pa.table(columns or {"_": pa.nulls(len(rows))})

    def bind(self, schema: pa.Schema) -> "RowExpression":
        return RowExpression(self, schema, sql.connect_without_files(self._scratch))

    def bind_condition(self, schema: pa.Schema) -> "RowExpression":
        bound = self.bind(schema)
        if bound.type not in (pa.bool_(), pa.null()):
            raise BadJob(f"{self.field}: {self} gives {bound.type}, not true or false. Compare it with something.")
        return bound

    def unfit(self, error: Exception, schema: pa.Schema) -> BadJob:
        """For DuckDB's refusal to bind it."""
        cause, types = cause_of(error), {name: schema.field(one).type for name, one in self.columns(schema).items()}
        if "volatile" in cause:
            cause = "it gives other values on each run, so no run could resume"
            remedy = "To pick rows by chance, write a condition such as hash(id) % 10 = 0."
        elif "WHERE clause cannot contain aggregates" in cause:
            cause, remedy = "it sums up several rows", "Put it in metrics, or use a list function such as list_avg."
        elif "UNNEST" in cause:
            cause, remedy = "it gives several rows", "Use an explode step."
        elif "GROUP BY" in cause:
            cause, remedy = "it gives a value for each row", "Sum it up, as with avg(...) or count(*) filter (...)."
        elif "avg(BOOLEAN)" in cause:
            remedy = "For the share that is true, write avg((...)::int)."
        elif "VARCHAR" in cause and (texts := [name for name, kind in types.items() if _is_text(kind)]):
            remedy = (
                f"If {texts[0]} holds numbers, write {texts[0]}::double, or give it a type in input_schema or in its "
                "step's output_schema."
            )
        else:
            lines = [line for line in str(error).splitlines() if line.startswith(("Did you mean", "Candidate Entr"))]
            remedy = " ".join(lines) or "Correct it."
        return BadJob(f"{self.field}: {self} cannot be computed: {cause}. {remedy}")


class RowExpression:
    """An expression that gives a value for each row, bound to a table's columns. Raises BadJob or InputRefused."""

    def __init__(self, expression: Expression, schema: pa.Schema, database: duckdb.DuckDBPyConnection) -> None:
        self._expression = expression
        self._database = database
        self._sources = expression.columns(schema)
        self.columns = list(dict.fromkeys(self._sources.values()))
        self._explained = 0
        self._unbound: Failure | None = None
        self._sql = f"(\n{expression.text}\n)"
        self.type = pa.null()
        if self._whole_column:
            self.type = schema.field(self._whole_column).type
            return
        empty = expression.arguments(no_rows(schema), self._sources)
        try:
            relation = database.from_arrow(empty)
            relation.filter(f"{self._sql} IS NULL")  # Refuses an aggregate, which would see only one partition.
            relation.select(duckdb.SQLExpression(f"try({self._sql})"))  # Refuses what is random.
            [kind] = relation.select(duckdb.SQLExpression(self._sql)).types
            self._sql = with_plain_numbers(self._sql, str(kind), empty.schema)
            self.type = JSON if str(kind) == "JSON" else _usual(self._compute(self._sql, empty).type)
        except duckdb.Error as error:
            if not may_fit_later(error, empty.schema):
                raise expression.unfit(error, schema) from None
            self._unbound = Failure("expression", cause_of(error))

    def evaluate(self, partition: Partition) -> tuple[pa.Array, dict[int, Failure]]:
        """The values, and why a row has none, by its index. The partition has at least `columns`."""
        if self._unbound:
            return pa.nulls(len(partition)), dict.fromkeys(range(len(partition)), self._unbound)
        if self._whole_column:
            return partition.arrow()[self._whole_column].combine_chunks(), {}
        rows = self._expression.arguments(partition.arrow(), self._sources)
        try:
            return self._typed(self._compute(self._sql, rows)), {}
        except (duckdb.OutOfMemoryException, duckdb.InterruptException):
            raise
        except duckdb.Error:
            # In a struct, a value that is null can be told from one that could not be computed.
            wrapped = self._compute(f"try({{'value': {self._sql}}})", rows)
        failed = np.flatnonzero(wrapped.is_null().to_numpy(zero_copy_only=False)).tolist()
        own = [index for index in failed if index not in partition.failures]
        return self._typed(wrapped.flatten()[0]), {index: self._explain(rows.slice(index, 1)) for index in own}

    def holds(self, partition: Partition) -> tuple[np.ndarray, dict[int, Failure]]:
        """The same for a condition. As in SQL, one that is null does not hold."""
        values, failures = self.evaluate(partition)
        return values.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False, writable=True), failures

    @cached_property
    def _whole_column(self) -> str | None:
        """A column that is only named keeps its type and values exactly."""
        names = self._expression.names
        return self._sources[names[0]] if names and self._expression.text.strip('"') == names[0] else None

    def _compute(self, text: str, rows: pa.Table) -> pa.Array:
        relation = self._database.from_arrow(rows).select(duckdb.SQLExpression(text).alias("value"))
        return in_one_piece(relation.to_arrow_table()["value"])

    def _typed(self, values: pa.Array) -> pa.Array:
        return values if values.type == self.type else values.cast(self.type)

    def _explain(self, row: pa.Table) -> Failure:
        cause = f"{self._expression} cannot be computed from this row's values"
        if self._explained < _MOST_EXPLAINED:
            self._explained += 1
            try:
                self._compute(self._sql, row)
            except duckdb.Error as error:
                cause = cause_of(error)
        return Failure("expression", cause)


def may_fit_later(error: duckdb.Error, arguments: pa.Schema) -> bool:
    """A function's column has no type until it has a value, and nor has any other that is all null."""
    return isinstance(error, duckdb.BinderException) and any(pa.null() in leaves(field.type) for field in arguments)


def with_plain_numbers(text: str, kind: str, arguments: pa.Schema) -> str:
    """DuckDB's sums are 128-bit integers, and its 0.5 is a decimal. Both would reach pandas as Decimal objects."""
    plain = re.sub(r"\bU?HUGEINT\b", "BIGINT", kind)
    has_decimals = any(pa.types.is_decimal(leaf) for field in arguments for leaf in leaves(field.type))
    if not (has_decimals or re.search("decimal|numeric", text, re.IGNORECASE)):
        plain = re.sub(r"\bDECIMAL\(\d+, ?\d+\)", "DOUBLE", plain)
    return text if plain == kind else f"CAST({text} AS {plain})"


def _usual(kind: pa.DataType) -> pa.DataType:
    """DuckDB has its own name for a list's items."""
    if is_list(kind):
        return pa.list_(_usual(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_usual(field.type)) for field in kind])
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _as_text(value: object) -> bytes | None:
    if value is None:
        return None
    return value.encode(errors="replace") if isinstance(value, str) else jsontext.dumps(value)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), JSON)
