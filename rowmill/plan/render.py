"""Renders and keys every row."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill.data import Partition, Table
from rowmill.errors import RowError
from rowmill.modes import Mode, PlainRequests
from rowmill.plan.keys import key_of, plain_key

EMPTY = "empty: the row has nothing to ask"

_DRAFTS = pa.schema(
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
_UNASKED = pa.schema({"row": pa.int64(), "error": pa.string()})


@dataclass
class Drafts:
    """Three files in `folder`: `drafts.parquet`, its blob file `bodies`, and `unasked.parquet` for the other rows."""

    folder: Path
    count: int = 0
    empty: int = 0
    failed: int = 0
    first_failure: tuple[int, str] | None = None
    any_sampled: bool = False

    def write(self, snapshot: Table, mode: Mode, job_digest: bytes) -> None:
        with (
            (self.folder / "bodies").open("wb", buffering=1 << 20) as bodies,
            pq.ParquetWriter(self.folder / "drafts.parquet", _DRAFTS, **sql.PLAIN_PARQUET) as drafts,
            pq.ParquetWriter(self.folder / "unasked.parquet", _UNASKED) as unasked,
        ):
            for batch in snapshot.partitions(mode.columns):
                plain, skipped = mode.render_plain(batch), list[tuple[int, str]]()
                asked = self._key_plain(plain, batch.start, job_digest, bodies)
                if len(asked) < len(batch):
                    others, skipped = self._draft(batch, set(plain.positions), mode, job_digest, bodies)
                    asked += others
                self.count += len(asked)
                if asked:
                    drafts.write_table(pa.table(list(zip(*asked, strict=True)), schema=_DRAFTS))
                if skipped:
                    unasked.write_table(pa.table(list(zip(*skipped, strict=True)), schema=_UNASKED))

    def _key_plain(
        self, plain: PlainRequests, start: int, job_digest: bytes, bodies: BinaryIO
    ) -> list[tuple[object, ...]]:
        asked: list[tuple[object, ...]] = []
        at, sampled, sort_from = bodies.tell(), plain.sampled, plain.sort_from
        for position, (body, rank) in zip(plain.positions, plain.bodies, strict=True):
            size, prefix = bodies.write(body), body[sort_from:]
            if len(prefix) > _HEAD:
                prefix = _shortened(prefix)
            asked.append((start + position, plain_key(job_digest, body), sampled, rank, prefix, at, size, None, None))
            at += size
        self.any_sampled |= sampled and bool(asked)
        return asked

    def _draft(
        self, batch: Partition, done: Set[int], mode: Mode, job_digest: bytes, bodies: BinaryIO
    ) -> tuple[list[tuple[object, ...]], list[tuple[int, str]]]:
        asked: list[tuple[object, ...]] = []
        skipped = []
        problems, at = batch.failures, bodies.tell()
        records = batch.records()
        mode.read_ahead([record for at, record in enumerate(records) if at not in problems] if problems else records)
        for row, record in enumerate(records, batch.start):
            if row - batch.start in done:
                continue
            try:
                if problems and row - batch.start in problems:
                    raise RowError(*problems[row - batch.start])
                draft = mode.draft(record)
            except RowError as error:
                skipped.append((row, str(error).encode(errors="replace").decode()))
                self.failed += 1
                self.first_failure = self.first_failure or skipped[-1]
                continue
            if draft is None:
                skipped.append((row, EMPTY))
                self.empty += 1
                continue
            body, route, attachments, sampled, rank, _, sort_from = draft
            size, prefix = bodies.write(body), body[sort_from:]
            if len(prefix) > _HEAD:
                prefix = _shortened(prefix)
            asked.append((row, key_of(job_digest, draft), sampled, rank, prefix, at, size, route, attachments))
            at += size
            self.any_sampled |= sampled
        return asked, skipped


_HEAD, _BLOCK, _FAR, _FAR_BLOCK = 320, 64, 32 << 10, 4096


def _shortened(body: bytes) -> bytes:
    """A short sort key under which bodies that share a start are neighbours, to within about one KV cache block."""
    near = [body[at : at + _BLOCK] for at in range(_HEAD, min(len(body), _FAR), _BLOCK)]
    far = [body[at : at + _FAR_BLOCK] for at in range(_FAR, len(body), _FAR_BLOCK)]
    return body[:_HEAD] + b"".join([crc32(block).to_bytes(4) for block in near + far])
