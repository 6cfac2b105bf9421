"""Drops duplicates, marks what the store holds and orders what is left."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill._util.blobs import read_blobs
from rowmill._util.humanize import count
from rowmill._util.secrets import redact
from rowmill.data import Table
from rowmill.errors import InputRefused, RowError
from rowmill.modes import Mode
from rowmill.pipeline.run import Run
from rowmill.plan import chunking
from rowmill.plan.chunk import Chunk, write_chunk
from rowmill.plan.keys import REPEAT_KEY, job_digest
from rowmill.plan.render import Drafts
from rowmill.store.gc_roots import claim

log = logging.getLogger(__name__)

_BATCH_ROWS = 32_768
_KEYS = pa.schema({"row": pa.int64(), "key": pa.binary(), "first": pa.bool_()})

_REPEATS = """
    CREATE TABLE repeats AS
    SELECT row, row_number() OVER (PARTITION BY key ORDER BY row) - 1 AS occurrence
    FROM read_parquet($drafts) WHERE sampled QUALIFY occurrence > 0
"""
_NO_REPEATS = "CREATE TABLE repeats (row BIGINT, occurrence BIGINT)"
_ORDERED = f"""
    WITH keyed AS (
        SELECT drafts.* REPLACE (CASE WHEN occurrence IS NULL THEN key ELSE {REPEAT_KEY} END AS key),
               coalesce(occurrence, 0) AS occurrence
        FROM read_parquet($drafts) AS drafts LEFT JOIN repeats USING (row)
    )
    SELECT row, key, body_at, body_size, route, attachments, sampled, occurrence,
           coalesce(round + 1, 0) AS round, "at" IS NOT NULL AS held, "at", size
    FROM keyed LEFT JOIN answers USING (key)
    ORDER BY rank, prefix, key, row
"""


@dataclass(frozen=True)
class Plan:
    folder: Path
    """Holds `keys.parquet` (row, key, first of its key) and `unasked.parquet` (row, error): each row is in one."""
    chunks: tuple[Chunk, ...]
    probe: Chunk | None
    """Goes first, unless stored answers already show that the job works."""
    answered: Chunk | None
    """One request that the store holds an answer to."""
    witness: bytes | None
    max_tokens: int
    held_bytes: int
    """The size of the index's payloads before this run asked anything."""
    rows: int
    empty: int
    failed: int

    @property
    def requests(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def missing(self) -> int:
        return sum(chunk.missing for chunk in self.chunks)

    @property
    def digest(self) -> str:
        return sha256("".join(chunk.digest for chunk in self.chunks).encode()).hexdigest()

    def describe(self) -> str:
        counts = {
            "to ask": self.missing,
            "in the store": self.requests - self.missing,
            "repeated": self.rows - self.requests - self.empty - self.failed,
            "empty": self.empty,
            "invalid": self.failed,
        }
        parts = [f"{number:,} {name}" for name, number in counts.items() if number or name == "to ask"]
        return f"{count(self.rows, 'row')}: {', '.join(parts)}."


def make_plan(run: Run, snapshot: Table) -> Plan:
    mode, folder = run.mode(snapshot.schema), run.folder("plan")
    drafts = Drafts(folder)
    drafts.write(snapshot, mode, job_digest(run, mode))
    _refuse_nothing_to_ask(run, snapshot, drafts)
    run.index.refresh()
    with sql.connect(run.scratch) as database:
        run.index.load(database, mode.max_tokens)
        requests = _Requests(run, mode, drafts)
        chunk_rows = run.job.chunk_rows or chunking.default_chunk_rows(run.job, drafts.count)
        chunks = chunking.cut(requests.ordered(database), chunk_rows, folder, str(mode.max_tokens).encode())
    (folder / "drafts.parquet").unlink()
    probe = None
    if requests.answered is None and run.job.checks.max_failed_fraction < 1:
        probe, chunks = chunking.take_probe(chunks, folder)
    plan = Plan(
        folder,
        tuple(chunks),
        probe,
        requests.answered,
        mode.witness,
        mode.max_tokens,
        run.index.payloads.stat().st_size,
        snapshot.rows,
        drafts.empty,
        drafts.failed,
    )
    if not run.read_only:
        claim(run.cache, run.claimant, plan.digest, folder / "keys.parquet")
    return plan


def _refuse_nothing_to_ask(run: Run, snapshot: Table, drafts: Drafts) -> None:
    first = f"{snapshot.place(drafts.first_failure[0])}: {drafts.first_failure[1]}" if drafts.first_failure else None
    if not drafts.count:
        cause = f"The first is {first}" if first else "The columns that the job uses are empty in every row"
        raise InputRefused(f"{redact(run.job.input)}: there is no row to ask. {cause}. Fix the input or the job.")
    if drafts.failed > run.job.checks.max_failed_fraction * snapshot.rows:
        log.warning(
            "%s rows cannot be asked, more than checks.max_failed_fraction allows: answers will be stored, "
            "but not published. The first is %s",
            f"{drafts.failed:,}",
            first,
        )


class _Requests:
    """The distinct requests in the order of asking. Going through them writes each row's key."""

    def __init__(self, run: Run, mode: Mode, drafts: Drafts) -> None:
        self._run = run
        self._mode = mode
        self._drafts = drafts
        self.answered: Chunk | None = None

    def ordered(self, database: duckdb.DuckDBPyConnection) -> Iterator[pa.RecordBatch]:
        folder = self._drafts.folder
        drafts = {"drafts": sql.literal_path(folder / "drafts.parquet")}
        database.execute(*((_REPEATS, drafts) if self._drafts.any_sampled else (_NO_REPEATS,)))
        last_key = pa.array([b""])
        with pq.ParquetWriter(folder / "keys.parquet", _KEYS, use_dictionary=False) as keys:
            for batch in database.sql(_ORDERED, params=drafts).to_arrow_reader(_BATCH_ROWS):
                first = pc.not_equal(batch["key"], pa.concat_arrays([last_key, batch["key"][:-1]]))
                last_key = batch["key"][-1:]
                keys.write_batch(pa.record_batch([batch["row"], batch["key"], first], schema=_KEYS))
                distinct = batch.filter(first)
                if self.answered is None and len(held := distinct.filter(distinct["held"])):
                    self.answered = write_chunk("answered", folder / "answered.arrow", pa.table(held.slice(0, 1)))
                yield self._without_invalid_answers(distinct) if self._run.retry_invalid else distinct

    def _without_invalid_answers(self, requests: pa.RecordBatch) -> pa.RecordBatch:
        held = []
        for piece in pa.table(requests).to_batches(1024):
            payloads = read_blobs(self._run.index.payloads, piece["at"].to_pylist(), piece["size"].to_pylist())
            held += [payload is not None and self._is_valid(payload) for payload in payloads]
        return requests.set_column(requests.schema.get_field_index("held"), "held", pa.array(held, pa.bool_()))

    def _is_valid(self, payload: bytes) -> bool:
        try:
            self._mode.read(payload)
        except RowError:
            return False
        return True
