"""A chunk as one file that any node can read: its requests, and the images and audio that only scratch holds."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill._util.files import Location
from rowmill.plan import Chunk, Plan
from rowmill.types import Request

_SCHEMA = pa.schema(
    {
        "key": pa.binary(),
        "body": pa.large_binary(),
        "route": pa.string(),
        "attachments": pa.binary(),
        "seed": pa.int64(),
        "round": pa.int64(),
        "files": pa.map_(pa.string(), pa.large_binary()),
    }
)
_BATCH_ROWS, _BATCH_BYTES = 1024, 4 << 20
_DOWNLOAD_BYTES = 32 << 20
_UPLOADS_AT_ONCE = 8


def share_chunks(plan: Plan, folder: Location) -> Plan:
    """Copies into `folder` each chunk that has something to ask. Call it where the plan was made."""
    with ThreadPoolExecutor(_UPLOADS_AT_ONCE, "share") as threads:
        copies = [
            threads.submit(copy_context().run, share_chunk, chunk, folder) if chunk else None
            for chunk in (plan.canary, plan.answered, *plan.chunks)
        ]
        canary, answered, *chunks = (copy.result() if copy else None for copy in copies)
    return replace(plan, canary=canary, answered=answered, chunks=tuple(filter(None, chunks)))


def share_chunk(chunk: Chunk, folder: Location) -> Chunk:
    if chunk.shared or not chunk.to_ask:
        return chunk
    name = f"{uuid.uuid4().hex}.arrow"
    local = chunk.path.with_name(name)
    try:
        with pa.ipc.new_stream(str(local), _SCHEMA, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            for rows in _rows(chunk):
                writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA))
        (folder / name).write(local)
    finally:
        local.unlink(missing_ok=True)
    return replace(chunk, shared=(folder / name).path)


@dataclass(frozen=True)
class FetchedChunk(Chunk):
    """A node's own copy of a shared chunk."""

    stored: Mapping[bytes, int] = field(default_factory=dict)
    """The highest round of each key that has been answered since the plan was made."""

    def requests(self) -> Iterator[Request]:
        for batch in pa.ipc.open_stream(pa.memory_map(str(self.path))):
            columns = batch.drop_columns("files").to_pydict().values()
            for key, body, route, attachments, seed, round in zip(*columns, strict=True):
                # With `retry_invalid` or `fresh`, the answer of an earlier round is the one to be replaced.
                if self.stored.get(key, -1) < round:
                    yield Request(key, body, route, attachments and self._located(attachments), seed, round)

    def without(self, answers: Iterable[pq.ParquetFile]) -> "FetchedChunk":
        """What is left to ask, given these files of the store. Blocks."""
        keys, stored = pa.array([request.key for request in self.requests()]), dict(self.stored)
        for file in answers:
            table = file.read(["key", "round"])
            for answer in table.filter(pc.is_in(table["key"], keys)).to_pylist():
                stored[answer["key"]] = max(answer["round"], stored.get(answer["key"], -1))
        left = replace(self, stored=stored)
        return replace(left, missing=sum(1 for _ in left.requests()))

    def _located(self, attachments: bytes) -> bytes:
        places = orjson.loads(attachments).items()
        return orjson.dumps({digest: place or str(self.path.with_name(digest)) for digest, place in places})


def fetch_chunk(chunk: Chunk, store_root: Location, scratch: Path) -> FetchedChunk:
    """Blocks. Its images and recordings go beside it, each named by its digest."""
    source, path = replace(store_root, path=str(chunk.shared)), scratch / f"{uuid.uuid4().hex}.arrow"
    with path.open("wb") as copy:
        for start in range(0, size := source.info()["size"], _DOWNLOAD_BYTES):
            copy.write(source.read_range(start, min(size, start + _DOWNLOAD_BYTES)))
    for batch in pa.ipc.open_stream(pa.memory_map(str(path))):
        for files in batch["files"].drop_null().to_pylist():
            for digest, content in files:
                # In one step, since another chunk's request may be reading the same file.
                (unfinished := path.with_suffix(".part")).write_bytes(content)
                unfinished.replace(scratch / os.path.basename(digest))
    return FetchedChunk(chunk.name, path, size=chunk.to_ask, missing=chunk.to_ask)


def _rows(chunk: Chunk) -> Iterator[list[tuple[object, ...]]]:
    """A batch at a time. A file that Rowmill saved from a cell or from the web is inlined once, and has no place."""
    rows: list[tuple[object, ...]] = []
    size, inlined = 0, set()
    for request in chunk.requests():
        files = {}
        if request.attachments:
            places = orjson.loads(request.attachments)
            saved = [digest for digest, place in places.items() if os.path.isabs(place) and place.endswith(digest)]
            files = {digest: Path(places[digest]).read_bytes() for digest in saved if digest not in inlined}
            inlined.update(saved)
            request = request._replace(attachments=orjson.dumps(places | dict.fromkeys(saved)))
        rows.append((*request, list(files.items()) or None))
        size += len(request.body) + sum(map(len, files.values()))
        if len(rows) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows
