"""Renders and keys every row."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rowmill._util import sql
from rowmill._util.write_behind import write_behind
from rowmill.data import Partition, Table
from rowmill.data.sizes import BATCH_BYTES
from rowmill.errors import RowError
from rowmill.modes import Mode, PlainRequests, RenderedRequest
from rowmill.plan.keys import key_of, plain_keys
from rowmill.plan.sort_keys import sort_keys
from rowmill.types import EMPTY, SKIPPED, Failure

_REQUESTS = pa.schema(
    {
        "row": pa.int64(),
        "key": pa.binary(),
        "sampled": pa.bool_(),
        "rank": pa.int64(),
        "prefix": pa.binary(),
        "body_at": pa.int64(),
        "body_size": pa.int64(),
        "route": pa.string(),
        "attachments": pa.binary(),
    }
)
_UNASKED = pa.schema({"row": pa.int64(), "failure": pa.string()})
_OF_A_REQUEST = ("sampled", "rank", "route", "attachments")
_StartsWithBody = TypeVar("_StartsWithBody", bound=tuple[Any, ...])


@dataclass
class Rendered:
    """Three files in `folder`: `requests.parquet`, its blob file `bodies`, and `unasked.parquet` for the other rows."""

    folder: Path
    requests: int = 0
    empty: int = 0
    skipped: int = 0
    waiting: int = 0
    """Rows that need an answer which an earlier step does not have yet."""
    failed: int = 0
    first_failure: tuple[int, Failure] | None = None
    any_sampled: bool = False

    def add(self, later: "Rendered", start: int) -> None:
        """Counts in those of later rows, whose ids start here."""
        for name in ("requests", "empty", "skipped", "waiting", "failed"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.any_sampled |= later.any_sampled
        if later.first_failure and not self.first_failure:
            self.first_failure = (start + later.first_failure[0], later.first_failure[1])


def render_table(table: Table, mode: Mode, key_prefix: bytes, folder: Path) -> Rendered:
    """The table may be one shard of many, so it is for the caller to have the mode review all rows."""
    rendered = Rendered(folder)
    with (
        (folder / "bodies").open("wb", buffering=1 << 20) as bodies,
        pq.ParquetWriter(folder / "requests.parquet", _REQUESTS, **sql.PARQUET_TO_SORT) as requests_file,
        pq.ParquetWriter(folder / "unasked.parquet", _UNASKED) as unasked_file,
        write_behind() as behind,
    ):
        renderer = _Renderer(mode, key_prefix, bodies, requests_file, unasked_file, behind, rendered)
        for partition in table.partitions(mode.columns):
            renderer.render(partition)
    return rendered


@dataclass
class _Renderer:
    mode: Mode
    key_prefix: bytes
    bodies: BinaryIO
    requests_file: pq.ParquetWriter
    unasked_file: pq.ParquetWriter
    behind: Callable[..., None]
    totals: Rendered
    body_bytes: int = 0

    def render(self, partition: Partition) -> None:
        plain = self.mode.render_plain(partition)
        self._write_plain(plain, partition.start)
        if len(plain.positions) == len(partition):
            return
        unasked: list[tuple[int, str]] = []
        for batch in _within_bytes(self._render_one_by_one(partition, set(plain.positions), unasked)):
            bodies, rows, requests = (list(column) for column in zip(*batch, strict=True))
            columns = {name: [getattr(request, name) for request in requests] for name in _OF_A_REQUEST}
            columns |= {"row": rows, "key": [key_of(self.key_prefix, request) for request in requests]}
            self._write(bodies, np.array([request.shared_bytes for request in requests]), columns)
        if unasked:
            self.unasked_file.write_table(pa.table(list(zip(*unasked, strict=True)), schema=_UNASKED))

    def _write_plain(self, plain: PlainRequests, start: int) -> None:
        rows = start + np.array(plain.positions, np.int64)
        for batch in _within_bytes(plain.bodies):
            bodies, size = list(map(itemgetter(0), batch)), len(batch)
            columns = {
                "row": rows[:size],
                "key": plain_keys(self.key_prefix, bodies),
                "rank": list(map(itemgetter(1), batch)),
                "sampled": pa.repeat(plain.sampled, size),
                "route": pa.nulls(size),
                "attachments": pa.nulls(size),
            }
            self._write(bodies, plain.shared_bytes, columns)
            rows = rows[size:]

    def _render_one_by_one(
        self, partition: Partition, skip: Set[int], unasked: list[tuple[int, str]]
    ) -> Iterator[tuple[bytes, int, RenderedRequest]]:
        """Each request, after its body and its row. The other rows go into `unasked`."""
        records = self.mode.records(partition)
        self.mode.read_ahead([record for index, record in enumerate(records) if index not in partition.failures])
        for index, (row, record) in enumerate(zip(partition.ids, records, strict=True)):
            if index in skip:
                continue
            request = partition.failures.get(index) or render_row(self.mode, record)
            if isinstance(request, Failure):
                unasked.append((row, request.to_json()))
                self._count_unasked(row, request)
            else:
                yield request.body, row, request

    def _write(self, bodies: list[bytes], shared_bytes: int | NDArray[np.int64], columns: dict[str, Any]) -> None:
        """`columns` are those of `requests.parquet` that do not follow from the bodies."""
        data, sizes = b"".join(bodies), np.fromiter(map(len, bodies), np.int64, len(bodies))
        offsets = self.body_bytes + np.cumsum(sizes) - sizes
        of_bodies = {"prefix": sort_keys(data, sizes, shared_bytes), "body_at": offsets, "body_size": sizes}
        requests = pa.table(columns | of_bodies, schema=_REQUESTS)
        self.behind(self._write_files, data, requests)
        self.body_bytes += len(data)
        self.totals.requests += len(requests)
        self.totals.any_sampled |= pc.any(requests["sampled"]).as_py()

    def _write_files(self, bodies: bytes, requests: pa.Table) -> None:
        self.bodies.write(bodies)
        self.requests_file.write_table(requests)

    def _count_unasked(self, row: int, failure: Failure) -> None:
        if failure == EMPTY:
            self.totals.empty += 1
        elif failure == SKIPPED:
            self.totals.skipped += 1
        elif failure.is_unanswered:
            self.totals.waiting += 1
        else:
            self.totals.failed += 1
            self.totals.first_failure = self.totals.first_failure or (row, failure)


def render_row(mode: Mode, record: dict[str, Any]) -> RenderedRequest | Failure:
    try:
        return mode.render(record) or EMPTY
    except RowError as error:
        return error.failure


def _within_bytes(items: Iterable[_StartsWithBody]) -> Iterator[list[_StartsWithBody]]:
    """A long template makes a partition's bodies far larger than its rows."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item[0])
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
