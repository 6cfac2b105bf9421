"""A table that is a list of shards, and how work is spread over them."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import ParamSpec, Self, TypeVar

import pyarrow as pa

from rowmill.cluster.files import SharedFiles
from rowmill.cluster.shard import Shard
from rowmill.cluster.workers import Workers
from rowmill.data import Partition, Table
from rowmill.data.failure_share import Baseline
from rowmill.data.table import Origin
from rowmill.steps import TableStep
from rowmill.steps.counts import Counts
from rowmill.types import Failure

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, repr=False)
class ShardedTable(Table):
    """It reads like any table, on any machine: a shard is downloaded when its rows are first asked for.

    Columns are added to it a shard at a time, with `for_each_shard`.
    """

    shards: tuple[Shard, ...]
    workers: Workers

    @classmethod
    def of(cls, shards: Sequence[Shard], workers: Workers, digest: str, files: int) -> "ShardedTable":
        return cls("", 0, digest, files, shards=(), workers=workers).with_shards(shards)

    def with_shards(self, shards: Sequence[Shard]) -> Self:
        baseline = Baseline.total([shard.table.baseline for shard in shards])
        return replace(self, shards=tuple(shards), rows=sum(shard.table.rows for shard in shards), baseline=baseline)

    @property
    def starts(self) -> list[int]:
        """The id of each shard's first row."""
        return list(accumulate((shard.table.rows for shard in self.shards[:-1]), initial=0))

    def _stored_schema(self) -> pa.Schema:
        return self.shards[0].schema

    def partitions(self, columns: Sequence[str] | None = None) -> Iterator[Partition]:
        columns = self.selected if columns is None else columns
        for start, table in self._opened(columns):
            for partition in table.partitions(columns):
                yield replace(partition, start=start + partition.start)

    def origins(self) -> Iterator[Origin]:
        """Their positions are those within their shards."""
        return (origin for _, table in self._opened([]) for origin in table.origins())

    def place(self, row: int, origin: Origin | None = None) -> str:
        number = bisect_right(self.starts, row) - 1
        return self.shards[number].open(self.workers.files, []).place(row - self.starts[number])

    def marked(self, failures: Iterable[tuple[int, Failure]], columns: Sequence[str] | None = None) -> Self:
        """Only for failures of whole rows."""
        assert columns is None
        shards, starts, files = list(self.shards), self.starts, self.workers.files
        for number, own in groupby(failures, key=lambda pair: bisect_right(starts, pair[0]) - 1):
            table = shards[number].open(files, []).marked((row - starts[number], failure) for row, failure in own)
            shards[number] = Shard.upload(table, files)
        return self.with_shards(shards)

    def failures(self) -> Iterator[tuple[int, Failure]]:
        for start, shard in zip(self.starts, self.shards, strict=True):
            if shard.failed_rows:
                yield from ((start + row, failure) for row, failure in shard.open(self.workers.files, []).failures())

    def failed_rows(self) -> int:
        return sum(shard.failed_rows for shard in self.shards)

    def added_names(self) -> list[str]:
        return list(self.shards[0].added_names)

    def keep_here(self) -> None:
        for shard in self.shards:
            shard.open(self.workers.files)

    def _opened(self, columns: Collection[str] | None) -> Iterator[tuple[int, Table]]:
        for start, shard in zip(self.starts, self.shards, strict=True):
            yield start, shard.open(self.workers.files, columns)


def as_task(table: Table, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls the function where the table is: as one task on the cluster, or here."""
    call = partial(function, *args, **kwargs)
    return table.workers.call(call) if isinstance(table, ShardedTable) else call()


def for_each_shard(table: Table, change: Callable[[Table], Table], columns: Collection[str] | None = None) -> Table:
    """`change` must treat each row by itself, and read only these columns."""
    if not isinstance(table, ShardedTable):
        return change(table)
    return table.with_shards(table.workers.map(partial(_changed, table.workers.files, change, columns), table.shards))


def transform(table: Table, step: TableStep) -> tuple[Table, Counts]:
    """A row's parts stay in its shard, so every table step can take a shard for the whole."""
    if not isinstance(table, ShardedTable):
        return step.apply(table)
    shards, counts = zip(*table.workers.map(partial(_applied, table.workers.files, step), table.shards), strict=True)
    return table.with_shards(shards), Counts.total(counts)


def _changed(
    files: SharedFiles, change: Callable[[Table], Table], columns: Collection[str] | None, shard: Shard
) -> Shard:
    return Shard.upload(change(shard.open(files, columns)), files)


def _applied(files: SharedFiles, step: TableStep, shard: Shard) -> tuple[Shard, Counts]:
    made, counts = step.apply(shard.open(files))
    return Shard.upload(made, files), counts
