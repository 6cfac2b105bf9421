"""The step that goes back from parts to the rows that they were made from."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rowmill.data import Table, TakenTable, ancestor_ids
from rowmill.data.cells import in_one_piece, no_rows, take
from rowmill.data.sizes import BATCH_ROWS
from rowmill.data.table import FailedValues
from rowmill.job.table_steps import Collect
from rowmill.steps.added_columns import ColumnWriter
from rowmill.steps.base import StepContext, TableStep
from rowmill.steps.counts import Counts
from rowmill.steps.failures import FailureReader, error_column, flags
from rowmill.types import Failure


class CollectStep(TableStep):
    """Where a step failed for one part, its lists are null for the whole row, and its error column says why."""

    def __init__(self, name: str, settings: Collect, context: StepContext) -> None:
        super().__init__(name, settings, context)
        self._parts = settings.collect

    @property
    def wanted_columns(self) -> list[str]:
        return []

    def describe(self) -> str:
        return f"back to the rows from before {self._parts}, with the columns since as lists"

    def apply(self, table: Table) -> tuple[Table, Counts]:
        before = self._before_parts(table)
        steps = table.failed_values[len(before.failed_values) :]
        collected = before
        for step in steps:
            collected = collected.marked(_of_parents(table, step, before), step.columns)
        collected = collected.with_baseline(collected, table)
        failures = [FailureReader(_only(collected, one).failures()) for one in collected.failed_values[-len(steps) :]]

        schema, fields = table.schema, []
        for step in steps:
            fields += [(name, pa.list_(schema.field(name).type)) for name in step.columns]
            fields.append((step.error_column, pa.string()))
        counts = Counts()
        with ColumnWriter(self._context.scratch, pa.schema(fields)) as writer:
            for ids, owners, parts in self._by_parent(table, before, [name for one in steps for name in one.columns]):
                columns: list[pa.Array] = []
                any_failed: dict[int, Failure] = {}
                for step, reader in zip(steps, failures, strict=True):
                    failed = reader.within(ids)
                    columns += _lists(parts.select(step.columns), owners - ids.start, flags(len(ids), failed))
                    columns.append(error_column(len(ids), failed))
                    any_failed = failed | any_failed
                writer.write(columns)
                for index, failure in any_failed.items():
                    counts.add_failure(before, ids[index], failure, is_carried=True)
        return collected.extended(writer.path), counts

    def _before_parts(self, table: Table) -> Table:
        assert isinstance(table, TakenTable)
        return table.parent if table.parts == self._parts else self._before_parts(table.parent)

    def _by_parent(self, table: Table, before: Table, names: list[str]) -> Iterator[tuple[range, np.ndarray, pa.Table]]:
        """Runs of parents that cover them all, each with all of its parts and the id of each part's parent."""
        schema = table.schema
        waiting = [no_rows(pa.schema([schema.field(name) for name in names]))]
        owners, done = [np.zeros(0, np.int64)], 0

        def up_to(end: int) -> Iterator[tuple[range, np.ndarray, pa.Table]]:
            nonlocal waiting, owners, done
            parts, ids = pa.concat_tables(waiting), np.concatenate(owners)
            while done < end:
                parents = range(done, min(end, done + BATCH_ROWS))
                count = int(ids.searchsorted(parents.stop))
                yield parents, ids[:count], parts.slice(0, count)
                parts, ids, done = parts.slice(count), ids[count:], parents.stop
            waiting, owners = [parts], [ids]

        for partition in table.partitions(names):
            rows, ids = partition.arrow(), ancestor_ids(table, np.asarray(partition.ids), before)
            # The one row of a parent without parts is no part.
            real = np.flatnonzero(rows[f"{self._parts}_index"].is_valid().to_numpy())
            waiting.append(pa.table([take(column, real) for column in rows.columns], schema=rows.schema))
            owners.append(ids[real])
            if ids[-1] > done:
                yield from up_to(int(ids[-1]))
        yield from up_to(before.rows)


def _only(table: Table, step: FailedValues) -> Table:
    return replace(table, marks=(), failed_values=(step,))


def _of_parents(table: Table, step: FailedValues, before: Table) -> Iterator[tuple[int, Failure]]:
    """Each parent's first failure among its parts: the step's own, or one that is a whole part's."""
    failures, last = FailureReader(replace(table, failed_values=(step,)).failures()), None
    for start in range(0, table.rows, BATCH_ROWS):
        if found := failures.within(range(start, start + BATCH_ROWS)):
            parents = ancestor_ids(table, start + np.array(list(found)), before).tolist()
            for parent, failure in zip(parents, found.values(), strict=True):
                if parent != last:
                    yield parent, failure
                last = parent


def _lists(parts: pa.Table, owners: np.ndarray, is_failed: np.ndarray) -> list[pa.Array]:
    """`owners` are indexes into `is_failed`."""
    kept = np.flatnonzero(~is_failed[owners])
    offsets = pa.array(np.searchsorted(owners[kept], np.arange(len(is_failed) + 1)), pa.int32())
    items = (in_one_piece(take(column, kept)) for column in parts.columns)
    return [pa.ListArray.from_arrays(offsets, one, mask=pa.array(is_failed)) for one in items]
