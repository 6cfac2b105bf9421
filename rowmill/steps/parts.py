"""What split and explode share: a row for each part of a row's value."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowmill.data import Table, Taker, match_column
from rowmill.data.cells import take
from rowmill.errors import BadJob
from rowmill.modes.columns import refuse_hiding
from rowmill.steps.added_columns import ColumnWriter
from rowmill.steps.base import RENAME, StepContext, TableStep
from rowmill.steps.counts import Counts
from rowmill.steps.expression import Expression
from rowmill.steps.failures import error_column, failed_in, named, partitions_for_expression
from rowmill.steps.row_expression import RowExpression
from rowmill.types import EMPTY, Failure


class Parts(NamedTuple):
    """Of some consecutive rows."""

    counts: np.ndarray
    """How many each row has."""
    values: pa.Array
    failures: dict[int, Failure]
    """Why a row could not be taken apart, by its index."""


class PartsStep(TableStep):
    """A row without parts, or whose value has failed, gives one row with a null part. No model is asked about it."""

    def __init__(self, name: str, settings: Any, context: StepContext) -> None:
        super().__init__(name, settings, context)
        self._source: str = getattr(settings, self.kind)
        self._expressions: dict[str, Expression] = {}

    def _expression(self, text: str) -> Expression:
        if text not in self._expressions:
            self._expressions[text] = Expression(text, self.kind, self._context.input_name, self._context.scratch)
        return self._expressions[text]

    @property
    def wanted_columns(self) -> list[str]:
        try:
            return self._expression(self._source).names
        except BadJob:  # It may be a column whose name has spaces.
            return [self._source]

    @property
    def added_names(self) -> list[str]:
        return [self.name, f"{self.name}_index", f"{self.name}_error"]

    @abstractmethod
    def _part_type(self, kind: pa.DataType) -> pa.DataType:
        """Raises BadJob if values of this type have no parts."""

    @abstractmethod
    def _parts(self, values: pa.Array) -> Parts: ...

    def apply(self, table: Table) -> tuple[Table, Counts]:
        refuse_hiding(table.schema, self.added_names, self._context.input_name, RENAME)
        column = match_column(self._source, table.schema.names)
        source = self._expression('"{}"'.format(column.replace('"', '""')) if column else self._source)
        bound, counts, taker = RowExpression(source, table.schema), Counts(), Taker(self._context.scratch)
        types = [self._part_type(bound.type), pa.int64(), pa.string()]
        writer = ColumnWriter(self._context.scratch, pa.schema(zip(self.added_names, types, strict=True)))

        def write_parts() -> Iterator[tuple[int, Failure]]:
            for partition in partitions_for_expression(table, bound.columns):
                values, own = bound.evaluate(partition)
                parts, carried = self._parts(values), failed_in(partition)
                failures = parts.failures | own | carried
                kept = parts.counts.copy()
                kept[list(failures)] = 0
                taker.add(np.repeat(partition.ids, np.maximum(kept, 1)))
                writer.write(_columns(parts, kept, failures))
                for index in np.flatnonzero(kept == 0).tolist():
                    failure = carried.get(index) or (named(self.name, failures[index]) if index in failures else EMPTY)
                    counts.add_failure(table, partition.ids[index], failure, is_carried=index in carried)
                    yield partition.ids[index], failure

        with writer:
            parts = taker.finish(table.marked(write_parts()), parts=self.name)
        # Collect goes back to the rows as they were: one without parts has an empty list, and is asked like any other.
        return replace(parts, parent=table).extended(writer.path).marked([], self.added_names[:2]), counts


def _columns(parts: Parts, kept: np.ndarray, failures: dict[int, Failure]) -> list[pa.Array]:
    rows = np.maximum(kept, 1)
    firsts = np.cumsum(rows) - rows
    indexes, is_missing = np.arange(rows.sum()) - np.repeat(firsts, rows), np.repeat(kept == 0, rows)
    positions = np.repeat(np.cumsum(parts.counts) - parts.counts, rows) + indexes
    with_null = pa.chunked_array([parts.values, pa.nulls(1, parts.values.type)])
    values = take(with_null, np.where(is_missing, len(parts.values), positions)).combine_chunks()
    errors = error_column(len(indexes), {int(firsts[index]): failure for index, failure in failures.items()})
    return [values, pa.array(indexes, pa.int64(), mask=is_missing), errors]
