"""The step that adds a column from an expression."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rowmill.data import Table
from rowmill.data.cells import take
from rowmill.job.table_steps import Compute
from rowmill.modes.columns import refuse_hiding
from rowmill.steps.added_columns import ColumnWriter, storable
from rowmill.steps.base import RENAME, StepContext, TableStep
from rowmill.steps.counts import Counts
from rowmill.steps.expression import Expression
from rowmill.steps.failures import error_column, failed_in, flags, named, partitions_for_expression
from rowmill.steps.row_expression import RowExpression
from rowmill.types import Failure


class ComputeStep(TableStep):
    def __init__(self, name: str, settings: Compute, context: StepContext) -> None:
        super().__init__(name, settings, context)
        self._expression = Expression(settings.compute, "compute", context.input_name, context.scratch)

    @property
    def wanted_columns(self) -> list[str]:
        return self._expression.names

    @property
    def added_names(self) -> list[str]:
        return [self.name, f"{self.name}_error"]

    def describe(self) -> str:
        return f"compute {self._expression}"

    def apply(self, table: Table) -> tuple[Table, Counts]:
        refuse_hiding(table.schema, self.added_names, self._context.input_name, RENAME)
        expression, counts = RowExpression(self._expression, table.schema), Counts()
        kind = storable(expression.type)
        writer = ColumnWriter(self._context.scratch, pa.schema(zip(self.added_names, [kind, pa.string()], strict=True)))

        def write_column() -> Iterator[tuple[int, Failure]]:
            for partition in partitions_for_expression(table, expression.columns):
                values, own = expression.evaluate(partition)
                carried = failed_in(partition)
                failures = own | carried
                values = values if values.type == kind else values.cast(kind)
                writer.write([_without(values, failures), error_column(len(partition), failures)])
                for index in sorted(failures):
                    failure = carried.get(index) or named(self.name, own[index])
                    counts.add_failure(table, partition.ids[index], failure, is_carried=index in carried)
                    yield partition.ids[index], failure

        with writer:
            return table.marked(write_column(), [self.name]).extended(writer.path), counts


def _without(values: pa.Array, failures: dict[int, Failure]) -> pa.Array:
    """An expression such as coalesce(answer, 'none') gives a value even where the answer failed."""
    if not failures:
        return values
    with_null = pa.chunked_array([values, pa.nulls(1, values.type)])
    return take(with_null, np.where(flags(len(values), failures), len(values), np.arange(len(values)))).combine_chunks()
