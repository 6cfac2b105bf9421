"""A chunk: a small reference to a run of requests on disk."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from rowmill._util.blobs import read_blobs
from rowmill.plan.keys import Seeds
from rowmill.types import Request

COLUMNS = ["key", "body_at", "body_size", "route", "attachments", "sampled", "occurrence", "round"]
_READ_AHEAD = 128


@dataclass(frozen=True)
class Chunk:
    name: str
    path: Path
    """An Arrow file of the requests that the store lacks, beside the blob file of their bodies."""
    size: int
    missing: int
    digest: str = ""
    """Of all of its keys, stored or not."""
    seeds: Seeds = field(default_factory=Seeds)
    in_canary: tuple[int, ...] = ()
    """Positions in the file that the plan's canary asks instead."""
    shared: str | None = None
    """The path, on the store's file system, of a copy that any node of a cluster can read."""

    @property
    def to_ask(self) -> int:
        return self.missing - len(self.in_canary)

    def table(self) -> pa.Table:
        return pa.ipc.open_file(pa.memory_map(str(self.path))).read_all()

    def requests(self) -> Iterator[Request]:
        if not self.missing:
            return
        position = 0
        for batch in self.table().to_batches(_READ_AHEAD):
            keys, offsets, sizes, *rest = (column.to_pylist() for column in batch.columns)
            bodies = read_blobs(self.path.with_name("bodies"), offsets, sizes)
            for key, body, route, attachments, sampled, occurrence, round in zip(keys, bodies, *rest, strict=True):
                if body is not None and position not in self.in_canary:
                    seed = self.seeds.seed(body, occurrence, round) if sampled else None
                    yield Request(key, body, route, attachments, seed, round)
                position += 1


def write_chunk(name: str, path: Path, requests: pa.Table, seeds: Seeds) -> Chunk:
    with pa.ipc.new_file(str(path), requests.select(COLUMNS).schema) as writer:
        writer.write_table(requests.select(COLUMNS))
    return Chunk(name, path, size=len(requests), missing=len(requests), seeds=seeds)
