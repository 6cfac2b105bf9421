"""Renders and keys every row."""

import logging
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill.data import Partition, Table
from rowmill.errors import RowError
from rowmill.modes import Mode, PlainRequests, RenderedRequest
from rowmill.plan.keys import key_of, plain_key
from rowmill.types import EMPTY, SKIPPED, Failure

log = logging.getLogger(__name__)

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
# Rows of those two are plain tuples, since there is one for every row of the dataset.
_Rows = list[tuple[object, ...]]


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


def render_table(table: Table, mode: Mode, key_prefix: bytes, folder: Path) -> Rendered:
    """Logs the mode's warnings. Raises InputRefused when the prompt reads a key that no row has."""
    rendered = Rendered(folder)
    with (
        (folder / "bodies").open("wb", buffering=1 << 20) as bodies,
        pq.ParquetWriter(folder / "requests.parquet", _REQUESTS, **sql.PLAIN_PARQUET) as requests_file,
        pq.ParquetWriter(folder / "unasked.parquet", _UNASKED) as unasked_file,
    ):
        renderer = _Renderer(mode, key_prefix, bodies, rendered)
        for partition in table.partitions(mode.columns):
            requests, unasked = renderer.render(partition)
            rendered.requests += len(requests)
            for file, rows in ((requests_file, requests), (unasked_file, unasked)):
                if rows:
                    file.write_table(pa.table(list(zip(*rows, strict=True)), schema=file.schema))
    for warning in mode.review(table):
        log.warning("%s", warning)
    return rendered


@dataclass
class _Renderer:
    mode: Mode
    key_prefix: bytes
    bodies: BinaryIO
    totals: Rendered

    def render(self, partition: Partition) -> tuple[_Rows, _Rows]:
        """The partition's requests, and its rows that are not asked."""
        plain = self.mode.render_plain(partition)
        requests = self._key_plain(plain, partition.start)
        if len(requests) == len(partition):
            return requests, []
        others, unasked = self._render_one_by_one(partition, skip=set(plain.positions))
        return requests + others, unasked

    def _key_plain(self, plain: PlainRequests, start: int) -> _Rows:
        requests: _Rows = []
        bodies, key_prefix, sampled, shared_bytes = self.bodies, self.key_prefix, plain.sampled, plain.shared_bytes
        at = bodies.tell()
        for position, (body, rank) in zip(plain.positions, plain.bodies, strict=True):
            size, prefix = bodies.write(body), body[shared_bytes:]
            if len(prefix) > _HEAD:
                prefix = _shortened(prefix)
            key = plain_key(key_prefix, body)
            requests.append((start + position, key, sampled, rank, prefix, at, size, None, None))
            at += size
        self.totals.any_sampled |= sampled and bool(requests)
        return requests

    def _render_one_by_one(self, partition: Partition, skip: Set[int]) -> tuple[_Rows, _Rows]:
        requests: _Rows = []
        unasked: _Rows = []
        records, at = self.mode.records(partition), self.bodies.tell()
        self.mode.read_ahead([record for index, record in enumerate(records) if index not in partition.failures])
        for index, (row, record) in enumerate(zip(partition.ids, records, strict=True)):
            if index in skip:
                continue
            request = partition.failures.get(index) or render_row(self.mode, record)
            if isinstance(request, Failure):
                unasked.append((row, request.to_json()))
                self._count_unasked(row, request)
                continue
            size, prefix = self.bodies.write(request.body), request.body[request.shared_bytes :]
            if len(prefix) > _HEAD:
                prefix = _shortened(prefix)
            key, sampled = key_of(self.key_prefix, request), request.sampled
            requests.append((row, key, sampled, request.rank, prefix, at, size, request.route, request.attachments))
            at += size
            self.totals.any_sampled |= sampled
        return requests, unasked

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


_HEAD, _BLOCK, _FAR, _FAR_BLOCK = 320, 64, 32 << 10, 4096


def _shortened(body: bytes) -> bytes:
    """A short sort key under which bodies that share a start are neighbours, to within about one KV cache block."""
    near = [body[at : at + _BLOCK] for at in range(_HEAD, min(len(body), _FAR), _BLOCK)]
    far = [body[at : at + _FAR_BLOCK] for at in range(_FAR, len(body), _FAR_BLOCK)]
    return body[:_HEAD] + b"".join([crc32(block).to_bytes(4) for block in near + far])
