"""The step that drops rows, and `where`, which drops rows of the input."""

from collections.abc import Iterator

import numpy as np

from rowmill.data import Partition, Table, Taker
from rowmill.errors import InputRefused
from rowmill.job.table_steps import Filter
from rowmill.steps.base import StepContext, TableStep
from rowmill.steps.counts import Counts
from rowmill.steps.expression import Expression
from rowmill.steps.failures import FailureReader, failed_in, flags, named
from rowmill.types import Failure


class FilterStep(TableStep):
    """A failed row stays, unless the condition reads its error. No later step asks one that stays only for that."""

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
        condition, counts = self._condition.bind_condition(table.schema), Counts()
        taker, any_failures = Taker(self._context.scratch), FailureReader(table.failures())
        error_columns = {f"{one.columns[0]}_error" for one in table.failed_values} & set(condition.columns)

        def take_rows() -> Iterator[tuple[int, Failure]]:
            for partition in table.needing(condition.columns).partitions(condition.columns):
                holds, own = condition.holds(partition)
                failed = any_failures.within(partition.ids)
                undecided = {index: one for index, one in failed.items() if not holds[index]} | failed_in(partition)
                for index in _judged_by_error(partition, error_columns, failed):
                    if undecided.pop(index, None) and not holds[index]:
                        counts.add_failure(table, partition.ids[index], failed[index], is_carried=True)
                stay = {at: self._named(table, partition.ids[at], own[at]) for at in own if at not in undecided}
                stay |= undecided
                taker.add(partition.start + np.flatnonzero(holds | flags(len(partition), stay)))
                for index in sorted(stay):
                    counts.add_failure(table, partition.ids[index], stay[index], is_carried=index in undecided)
                    yield partition.ids[index], stay[index]

        return taker.finish(table.marked(take_rows())), counts

    def _named(self, table: Table, row: int, failure: Failure) -> Failure:
        return named(self.name, failure)


class Where(FilterStep):
    """It runs before any model, so a row that it cannot judge refuses the input."""

    _field = "where"

    def __init__(self, condition: str, context: StepContext) -> None:
        super().__init__("where", Filter(filter=condition), context)

    def _named(self, table: Table, row: int, failure: Failure) -> Failure:
        remedy = "Fix the input, or allow for such values, as with try_cast(... as int) or try(...)."
        raise InputRefused(f"{table.place(row)}: where cannot judge this row: {failure.detail}. {remedy}")


def _judged_by_error(partition: Partition, error_columns: set[str], failed: dict[int, Failure]) -> set[int]:
    """The failed rows whose failure the condition has seen. One that only waits for its answer has not failed yet."""
    errors = [partition.values(name) for name in error_columns] if failed else []
    return {index for index, one in failed.items() if not one.is_unanswered and any(seen[index] for seen in errors)}
