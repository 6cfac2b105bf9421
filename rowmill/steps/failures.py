"""Failures on their way from step to step."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rowmill.data import Partition, Table
from rowmill.types import EMPTY, UNANSWERED, Failure

_NAMED = "step "


def named(step: str | None, failure: Failure) -> Failure:
    """As the later steps carry it: `step judge failed: HTTP 500: ...`."""
    if step is None:
        return failure
    kind = f"{step} {failure.kind}" if failure == UNANSWERED else f"{step} failed: {failure.kind}"
    return failure._replace(kind=_NAMED + kind)


def is_of_step(step: str, failure: Failure) -> bool:
    return failure.kind.startswith(f"{_NAMED}{step} failed: ")


def is_of_a_step(failure: Failure) -> bool:
    """If not, the row came in failed."""
    return failure.kind.startswith(_NAMED)


def failed_in(partition: Partition) -> dict[int, Failure]:
    return {index: failure for index, failure in partition.failures.items() if failure != EMPTY}


def error_column(rows: int, failures: dict[int, Failure]) -> pa.Array:
    if not failures:
        return pa.nulls(rows, pa.string())
    return pa.array([str(failures[index]) if index in failures else None for index in range(rows)], pa.string())


def flags(rows: int, indexes: Iterable[int]) -> np.ndarray:
    flagged = np.zeros(rows, bool)
    flagged[list(indexes)] = True
    return flagged


class FailureReader:
    """Goes through failures that are in order of id, beside the partitions of their table."""

    def __init__(self, failures: Iterable[tuple[int, Failure]]) -> None:
        self._failures = iter(failures)
        self._next = next(self._failures, None)

    def within(self, ids: range) -> dict[int, Failure]:
        """By their index among these ids, which follow those of the last call."""
        found = {}
        while self._next and self._next[0] < ids.stop:
            found[self._next[0] - ids.start] = self._next[1]
            self._next = next(self._failures, None)
        return found


def partitions_for_expression(table: Table, columns: list[str]) -> Iterator[Partition]:
    """Their failures are those of the values that it needs. It takes on a step's failures by reading its error."""
    unhandled = replace(
        table, failed_values=tuple(one for one in table.failed_values if one.error_column not in columns)
    )
    waiting = FailureReader(pair for pair in handled_failures(table, columns) if pair[1].is_unanswered)
    for partition in unhandled.needing(columns).partitions(columns):
        yield replace(partition, failures=waiting.within(partition.ids) | failed_in(partition))


def handled_failures(table: Table, columns: list[str]) -> Iterator[tuple[int, Failure]]:
    """Those of the steps whose error columns are among these."""
    handled = tuple(one for one in table.failed_values if one.error_column in columns)
    return replace(table, marks=(), failed_values=handled).failures()
