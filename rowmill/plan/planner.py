"""Drops duplicates, marks what the store holds and orders what is left."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill._util.blobs import read_blobs
from rowmill._util.humanize import count, printable
from rowmill._util.write_behind import write_behind
from rowmill.data import Table
from rowmill.errors import InputRefused, RowError
from rowmill.job.settings import PlanSettings
from rowmill.modes import Mode
from rowmill.plan.chunk import COLUMNS, Chunk, write_chunk
from rowmill.plan.chunking import cut_into_chunks, default_chunk_rows, take_canary
from rowmill.plan.keys import REPEAT_KEY, Seeds, key_prefix
from rowmill.plan.render import Rendered, render_table
from rowmill.plan.tag_search import choose_tag
from rowmill.store import Index
from rowmill.store.index import Wanted
from rowmill.store.ledger import Ledger
from rowmill.types import Request

log = logging.getLogger(__name__)

DISTINCT = "distinct.parquet"
"""In the folder of a plan that is asked in parts: its distinct requests, in order."""
_BATCH_ROWS = 32_768
_KEYS = pa.schema({"row": pa.int64(), "key": pa.binary(), "asked_in": pa.int32()})

_REPEATS = """
    CREATE TABLE repeats AS
    SELECT row, row_number() OVER (PARTITION BY key ORDER BY row) - 1 AS occurrence
    FROM requests WHERE sampled QUALIFY occurrence > 0
"""
_NO_REPEATS = "CREATE TABLE repeats (row BIGINT, occurrence BIGINT)"
_KEYED = f"""
    CREATE VIEW keyed AS
    SELECT requests.* REPLACE (CASE WHEN occurrence IS NULL THEN key ELSE {REPEAT_KEY} END AS key),
           coalesce(occurrence, 0) AS occurrence
    FROM requests LEFT JOIN repeats USING (row)
"""
# DuckDB holds a UUID within the row, and a blob of the same 16 bytes behind a pointer.
_ORDERED = """
    SELECT row, id::BLOB AS key, body_at, body_size, route, attachments, sampled, occurrence,
           coalesce(round + 1, floor, 0) AS round, "at" IS NOT NULL AS cached, "at", size, cut_off, server
    FROM (SELECT * EXCLUDE (key), key::UUID AS id FROM keyed LEFT JOIN floors USING (key))
    LEFT JOIN answers ON id = answers.key::UUID
    ORDER BY rank, prefix, id, row
"""


@dataclass(frozen=True)
class Plan:
    folder: Path
    """Holds `keys.parquet` (row, key, asked_in) and `unasked.parquet` (row, failure): each row is in one.

    `asked_in` is the round in which the request is asked. Only the first row of a request that the store lacks has one.
    """
    chunks: tuple[Chunk, ...]
    canary: Chunk | None
    """A few requests that go first, unless stored answers already show that the job works."""
    answered: Chunk | None
    """One request that the store holds an answer to."""
    health_check: bytes | None
    wanted: Wanted
    stored_by_server: dict[int, int]
    """How many of its requests have a stored answer, by the id of the server that gave it."""
    tag: str
    scope: str
    """A digest of all that its keys share."""
    rows: int
    empty: int
    skipped: int
    waiting: int
    failed: int
    settings: PlanSettings
    part: str | None = None
    """What people are shown as its name, if it is a part of a step's plan."""
    pending: int = 0
    """How many of the missing requests are in a provider's batches."""
    meets_batches: bool = False
    """Whether the store notes batches of such requests that are not done with."""

    @property
    def rows_asked(self) -> int:
        """The rows that have a request."""
        return self.rows - self.empty - self.skipped - self.waiting - self.failed

    @property
    def requests(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def missing(self) -> int:
        return sum(chunk.missing for chunk in self.chunks)

    @property
    def digest(self) -> str:
        return sha256("".join(chunk.digest for chunk in self.chunks).encode()).hexdigest()

    def missing_requests(self) -> Iterator[Request]:
        for chunk in (self.canary, *self.chunks):
            if chunk:
                yield from chunk.requests()

    def describe(self, *, is_one_of_steps: bool = False) -> str:
        counts = {
            "to ask": self.missing - self.pending,
            "at the provider": self.pending,
            "in the store": self.requests - self.missing,
            "repeated": self.rows_asked - self.requests,
            "empty": self.empty,
            "skipped": self.skipped,
            "waiting for an earlier step": self.waiting,
            "failed" if is_one_of_steps else "invalid": self.failed,
        }
        parts = [f"{number:,} {name}" for name, number in counts.items() if number or name == "to ask"]
        return f"{count(self.rows, 'row')}: {', '.join(parts)}."


def make_plan(
    table: Table,
    mode: Mode,
    index: Index,
    ledger: Ledger,
    settings: PlanSettings,
    folder: Path,
    *,
    render: Callable[[Table, Mode, bytes, Path], Rendered] = render_table,
) -> Plan:
    """Raises InputRefused when a job of one step has rows, and none of them can be asked."""
    folder.mkdir(parents=True, exist_ok=True)
    tag = choose_tag(table, mode, index, ledger.tags, folder)
    prefix = key_prefix(mode, tag)
    rendered = render(table, mode, prefix, folder)
    for warning in mode.review(table):
        log.warning("%s", warning)
    _refuse_nothing_to_ask(table, rendered, mode.settings.input.name, settings)
    seeds = Seeds.of(mode.settings.requests.sampling, tag)
    chunk_rows = settings.chunk_rows or default_chunk_rows(rendered.requests, on_cluster=settings.on_cluster)
    retried = ledger.batches.retried() if settings.retry_invalid else set()
    requests = _DistinctRequests(rendered, mode, index, retried, retry_invalid=settings.retry_invalid)
    with sql.connect(folder) as database:
        _load_keyed_requests(rendered, database)
        keys = database.sql("SELECT key FROM keyed").to_arrow_reader(_BATCH_ROWS)
        index.select((batch["key"] for batch in keys), rendered.requests, folder)
        notes = index.copy_notes()
        index.refresh()
        if rendered.requests:
            ledger.fresh.plan(index, notes, database)
        index.load(database, mode.wanted)
        ordered = requests.ordered(database)
        if settings.in_parts:
            ordered = _copied(ordered, folder / DISTINCT)
        chunks = cut_into_chunks(ordered, chunk_rows, folder, str(mode.max_tokens).encode(), seeds)
    (folder / "requests.parquet").unlink()
    canary = answered = None
    if requests.first_cached is not None:
        answered = write_chunk("answered", folder / "answered.arrow", requests.first_cached, seeds)
    elif settings.max_failed_fraction < 1 and rendered.requests > _rows_that_may_fail(table, settings):
        canary, chunks = take_canary(chunks, folder)
    return Plan(
        folder=folder,
        chunks=tuple(chunks),
        canary=canary,
        answered=answered,
        health_check=mode.health_check,
        wanted=mode.wanted,
        stored_by_server=dict(requests.stored_by_server),
        tag=tag,
        scope=prefix.hex(),
        rows=table.rows,
        empty=rendered.empty,
        skipped=rendered.skipped,
        waiting=rendered.waiting,
        failed=rendered.failed,
        settings=settings,
    )


def _copied(batches: Iterator[pa.RecordBatch], path: Path) -> Iterator[pa.RecordBatch]:
    with ExitStack() as stack:
        writer = None
        for batch in batches:
            wanted = batch.select([*COLUMNS, "cached"])
            writer = writer or stack.enter_context(pq.ParquetWriter(path, wanted.schema, **sql.PLAIN_PARQUET))
            writer.write_batch(wanted)
            yield batch


def _rows_that_may_fail(table: Table, settings: PlanSettings) -> float:
    """A step that asks so few of its rows needs no canary, whose failure would stop a run that can be published."""
    return settings.max_failed_fraction * table.rows if settings.is_one_of_steps else 0


def _refuse_nothing_to_ask(table: Table, rendered: Rendered, input_name: str, settings: PlanSettings) -> None:
    first = None
    if rendered.first_failure:
        row, failure = rendered.first_failure
        first = f"{table.place(row)}: {failure}"
    if not rendered.requests and table.rows and not settings.is_one_of_steps:
        cause = f"The first is {first}" if first else "The columns that the job uses are empty in every row"
        raise InputRefused(
            f"{input_name}: there is no row to ask. {cause.removesuffix('.')}. Fix the input or the job."
        )
    if settings.may_fail:
        return
    if rendered.failed and float(table.least_failed_share(rendered.failed)) > settings.max_failed_fraction:
        log.warning(
            "%s cannot be asked, more than checks.max_failed_fraction allows: answers will be stored, "
            "but not published. The first is %s",
            count(rendered.failed, "row"),
            printable(str(first)),
        )


def _load_keyed_requests(rendered: Rendered, database: duckdb.DuckDBPyConnection) -> None:
    """Creates the view `keyed`, in which equal sampled requests have different keys."""
    database.read_parquet(sql.literal_path(rendered.folder / "requests.parquet")).create_view("requests")
    database.execute(_REPEATS if rendered.any_sampled else _NO_REPEATS)
    database.execute(_KEYED)


class _DistinctRequests:
    """The distinct requests in the order of asking. Going through them writes each row's key."""

    def __init__(
        self, rendered: Rendered, mode: Mode, index: Index, retried: set[tuple[bytes, int]], *, retry_invalid: bool
    ) -> None:
        """The answers of the keys and rounds in `retried` stand, or each run of a schedule would pay for them again."""
        self._folder = rendered.folder
        self._mode = mode
        self._index = index
        self._retried = retried
        self._retry_invalid = retry_invalid
        self.first_cached: pa.Table | None = None
        self.stored_by_server: Counter[int] = Counter()

    def ordered(self, database: duckdb.DuckDBPyConnection) -> Iterator[pa.RecordBatch]:
        last_key = pa.array([b""])
        with (
            pq.ParquetWriter(self._folder / "keys.parquet", _KEYS, use_dictionary=False) as keys,
            write_behind() as behind,
        ):
            for batch in database.sql(_ORDERED).to_arrow_reader(_BATCH_ROWS):
                first = pc.not_equal(batch["key"], pa.concat_arrays([last_key, batch["key"][:-1]]))
                last_key = batch["key"][-1:]
                distinct = batch.filter(first)
                if self.first_cached is None and len(cached := distinct.filter(distinct["cached"])):
                    self.first_cached = pa.table(cached.slice(0, 1))
                if self._retry_invalid:
                    distinct = self._without_invalid_answers(distinct)
                asked_in = pc.if_else(distinct["cached"], None, distinct["round"])
                asked_in = pc.replace_with_mask(pa.nulls(len(batch), asked_in.type), first, asked_in)
                behind(keys.write_batch, pa.record_batch([batch["row"], batch["key"], asked_in], schema=_KEYS))
                servers = pc.value_counts(distinct["server"].filter(distinct["cached"])).to_pylist()
                self.stored_by_server.update({server["values"]: server["counts"] for server in servers})
                yield distinct

    def _without_invalid_answers(self, requests: pa.RecordBatch) -> pa.RecordBatch:
        cached: list[bool] = []
        for piece in pa.table(requests).to_batches(1024):
            payloads = read_blobs(self._index.payloads, piece["at"].to_pylist(), piece["size"].to_pylist())
            columns = (piece[name].to_pylist() for name in ("key", "round", "cut_off"))
            for payload, key, next_round, is_cut_off in zip(payloads, *columns, strict=True):
                was_retried = payload is not None and (key, next_round - 1) in self._retried
                cached.append(was_retried or self._is_valid(payload, is_cut_off))
        return requests.set_column(requests.schema.get_field_index("cached"), "cached", pa.array(cached, pa.bool_()))

    def _is_valid(self, payload: bytes | None, is_cut_off: bool | None) -> bool:
        if payload is None:
            return False
        read = self._mode.read_cut_off if is_cut_off else self._mode.read
        try:
            read(payload)
        except RowError:
            return False
        return True
