"""Computes an expression for each row, a partition at a time. A row that it cannot take fails alone."""

import re
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa

from rowmill.data import JSON, Partition, Status
from rowmill.data.cells import in_one_piece, no_rows
from rowmill.data.schema import is_list
from rowmill.errors import BadJob
from rowmill.steps.expression import Expression, may_fit_later, with_plain_numbers, without_nan
from rowmill.steps.syntax import cause_of
from rowmill.types import Failure

# DuckDB says why only when it is given the one row, which takes milliseconds.
_MOST_EXPLAINED = 100


class RowExpression:
    """An expression that gives a value for each row, bound to a table's columns. Raises BadJob or InputRefused."""

    def __init__(self, expression: Expression, schema: pa.Schema) -> None:
        self._expression = expression
        self._database = database = expression.connect()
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
        else:
            self._refuse_unfit_constant(empty.schema)

    def _refuse_unfit_constant(self, arguments: pa.Schema) -> None:
        """DuckDB converts the 'yes' in `votes = 'yes'` to the other side's type only once there is a row."""
        try:
            self._compute(self._sql, pa.table({field.name: pa.nulls(1, field.type) for field in arguments}))
        except duckdb.Error as error:
            for constant in map(re.escape, re.findall("'[^']*'", cause_of(error))):
                compared = rf"(?:[=<>]|\bin\s*\((?:[^()]*,)?)\s*{constant}|{constant}\s*[=<>!]"
                if re.search(compared, self._expression.text, re.IGNORECASE):
                    types = ", ".join(f"{field.name} is {field.type}" for field in arguments)
                    raise BadJob(
                        f"{self._expression.field}: {self._expression} cannot be computed: {cause_of(error)}. "
                        f"Compare values of one type ({types}). For a list, use list_contains or list_mode."
                    ) from None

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
        own = [index for index in failed if partition.status(index) is not Status.FAILED]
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
        values = values if values.type == self.type else values.cast(self.type)
        return without_nan(values) if pa.types.is_floating(self.type) else values

    def _explain(self, row: pa.Table) -> Failure:
        cause = f"{self._expression} cannot be computed from this row's values"
        if self._explained < _MOST_EXPLAINED:
            self._explained += 1
            try:
                self._compute(self._sql, row)
            except duckdb.Error as error:
                cause = cause_of(error)
        return Failure("expression", cause)


def bind_condition(expression: Expression, schema: pa.Schema) -> RowExpression:
    bound = RowExpression(expression, schema)
    if bound.type not in (pa.bool_(), pa.null()):
        remedy = "Compare it with something."
        raise BadJob(f"{expression.field}: {expression} gives {bound.type}, not true or false. {remedy}")
    return bound


def _usual(kind: pa.DataType) -> pa.DataType:
    """DuckDB has its own name for a list's items."""
    if is_list(kind):
        return pa.list_(_usual(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_usual(field.type)) for field in kind])
    return kind.value_type if pa.types.is_dictionary(kind) else kind
