"""Cuts the ordered requests into chunks, and picks the few that go first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import sha256
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.plan.chunk import COLUMNS, Chunk, write_chunk
from rowmill.plan.keys import Seeds
from rowmill.store.key_filter import key_bytes

CANARY_SIZE = 8
# The smallest chunk, and the most chunks. A task costs as much as a hundred quick requests, so one machine wants few.
# A replica takes whole chunks, so a cluster needs enough to go round.
_ON_ONE_MACHINE = (2000, 50)
_ON_A_CLUSTER = (32, 400)


def default_chunk_rows(requests: int, *, on_cluster: bool) -> int:
    """Grows by doubling, so that a growing input keeps its chunk size for long."""
    rows, most = _ON_A_CLUSTER if on_cluster else _ON_ONE_MACHINE
    while requests > rows * most:
        rows *= 2
    return rows


def cut_into_chunks(
    requests: Iterable[pa.RecordBatch], chunk_rows: int, folder: Path, salt: bytes, seeds: Seeds, part: str = "all"
) -> list[Chunk]:
    """Requests whose `cached` column is true count toward a chunk's size and digest, but are not written."""
    chunks = []
    for number, pieces in groupby(_pieces(requests, chunk_rows), key=lambda numbered: numbered[0]):
        path, digest, size, missing = folder / f"{part}-{number}.arrow", sha256(salt), 0, 0
        writer = None
        for _, piece in pieces:
            digest.update(key_bytes(piece["key"]))
            wanted = piece.select(COLUMNS).filter(pc.invert(piece["cached"]))
            size, missing = size + len(piece), missing + len(wanted)
            if len(wanted):
                writer = writer or pa.ipc.new_file(str(path), wanted.schema)
                writer.write_batch(wanted)
        if writer:
            writer.close()
        chunks.append(Chunk(str(number + 1), path, size, missing, digest.hexdigest(), seeds))
    return [replace(chunk, name=f"chunk {chunk.name} of {len(chunks)}") for chunk in chunks]


def _pieces(batches: Iterable[pa.RecordBatch], chunk_rows: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    position = 0
    for batch in batches:
        while len(batch):
            piece = batch.slice(0, chunk_rows - position % chunk_rows)
            yield position // chunk_rows, piece
            position, batch = position + len(piece), batch.slice(len(piece))


def take_canary(chunks: list[Chunk], folder: Path, part: str = "all") -> tuple[Chunk, list[Chunk]]:
    """A few requests spread over the plan, and the chunks without them."""
    total = sum(chunk.missing for chunk in chunks)
    picks = np.unique(np.linspace(0, total - 1, CANARY_SIZE).round().astype(int)).tolist()
    taken, rest, start = [], [], 0
    for chunk in chunks:
        in_canary = tuple(pick - start for pick in picks if start <= pick < start + chunk.missing)
        if in_canary:
            taken.append(chunk.table().take(list(in_canary)))
        rest.append(replace(chunk, in_canary=in_canary))
        start += chunk.missing
    return write_chunk("canary", folder / f"{part}-canary.arrow", pa.concat_tables(taken), chunks[0].seeds), rest
