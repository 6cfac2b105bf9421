"""The step that drops rows, and `where`, which drops rows of the input."""

from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from rowmill.data import Table, Taker
from rowmill.errors import InputRefused
from rowmill.job.table_steps import Filter
from rowmill.steps.base import StepContext, TableStep
from rowmill.steps.counts import Counts
from rowmill.steps.expression import Expression
from rowmill.steps.failures import FailureReader, failed_in, flags, handled_failures, named
from rowmill.steps.row_expression import bind_condition
from rowmill.types import Failure


class FilterStep(TableStep):
    """A failed row is dropped only if the condition reads its error. Otherwise it is held back: kept, and not asked."""

    _field = "filter"

    def __init__(self, name: str, settings: Filter, context: StepContext) -> None:
        super().__init__(name, settings, context)
        self._condition = Expression(settings.filter, self._field, context.input_name, context.scratch)

    @property
    def wanted_columns(self) -> list[str]:
        return self._condition.names

    def describe(self) -> str:
        return f"keep the rows where {self._condition}"

    def apply(self, table: Table) -> tuple[Table, Counts]:
        condition, counts = bind_condition(self._condition, table.schema), Counts()
        taker = Taker(self._context.scratch)
        all_failures, handled_ones = map(FailureReader, (table.failures(), handled_failures(table, condition.columns)))

        def take_rows() -> Iterator[tuple[int, Failure]]:
            """Yields the rows that stay because they cannot be judged."""
            for partition in table.needing(condition.columns).partitions(condition.columns):
                holds, errors = condition.holds(partition)
                failed, lacking = all_failures.within(partition.ids), failed_in(partition)
                handled = {at for at, one in handled_ones.within(partition.ids).items() if not one.is_unanswered}
                held_back = {}
                for index in sorted(failed.keys() | errors.keys()):
                    row = partition.ids[index]
                    if index not in failed:
                        held_back[index] = self._fail(table, row, errors[index])
                        counts.add_failure(table, row, held_back[index])
                    elif not holds[index] or (index in lacking and index not in handled):
                        counts.add_failure(table, row, failed[index], is_carried=True)
                        if index not in handled:
                            held_back[index] = lacking.get(index, failed[index])
                taker.add(partition.start + np.flatnonzero(holds | flags(len(partition), held_back)))
                yield from ((partition.ids[index], failure) for index, failure in held_back.items())

        return taker.finish(table.marked(take_rows())), counts

    def _fail(self, table: Table, row: int, failure: Failure) -> Failure:
        """Acts on a row for which the condition cannot be computed."""
        return named(self.name, failure)


class Where(FilterStep):
    """It runs before any model, so a row that it cannot judge refuses the input."""

    _field = "where"

    def __init__(self, condition: str, context: StepContext) -> None:
        super().__init__("where", Filter(filter=condition), context)

    def _fail(self, table: Table, row: int, failure: Failure) -> NoReturn:
        remedy = "Fix the input, or allow for such values, as with try_cast(... as int) or try(...)."
        raise InputRefused(f"{table.place(row)}: where cannot judge this row: {failure.detail}. {remedy}")
