"""A run's local copy of the stored answers to its keys, which DuckDB can join and no other run can change."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill._util.blobs import read_blobs
from rowmill._util.sql import PARQUET_TO_SORT, literal_path
from rowmill._util.write_behind import write_behind
from rowmill.store.fresh_notes import FreshNote, copy_fresh_notes, load_floors
from rowmill.store.key_filter import KeyFilter
from rowmill.store.model_cache import REPETITIVE, SCHEMA, ModelCache
from rowmill.store.probe import Probe
from rowmill.types import CUT_OFF_REASONS, GOOD_FINISH_REASONS, MOST_TOKENS_OF_EMPTY_ANSWER

_COLUMNS = [name for name in SCHEMA.names if name != "payload"]
_SCHEMA = pa.schema([*(SCHEMA.field(name) for name in _COLUMNS), ("at", pa.int64()), ("size", pa.int64())])

_USABLE = "max_tokens = {limit:d} OR (finish_reason = 'stop' AND max_tokens BETWEEN 1 AND {limit:d})"
_CUT_OFF = f"lower(finish_reason) IN {tuple(sorted(CUT_OFF_REASONS))}"
# The first release stored every reply. These two pass over those that `why_no_answer` keeps out of the store.
_ENDED_WELL = f"finish_reason IS NULL OR lower(finish_reason) IN {tuple(sorted(GOOD_FINISH_REASONS))}"
_NOT_BLANK = f"""
    (size = {{blank_size:d}} AND (
        {_CUT_OFF}
        OR regexp_matches(lower(finish_reason), '^(tool|function)_')
        OR completion_tokens > {MOST_TOKENS_OF_EMPTY_ANSWER} * {{texts:d}}
    )) IS NOT TRUE
"""
_NOT_RETIRED = "FROM stored ANTI JOIN floors ON stored.key = floors.key AND round < floor"
# Few keys have two answers, and only those are sorted. The order is total and uses only what compaction preserves, so
# every reader picks the same one.
_ANSWERS = f"""
    CREATE TABLE contested AS SELECT hash(key) AS hashed FROM usable GROUP BY hashed HAVING count(*) > 1;
    CREATE VIEW answers AS
    SELECT key, finish_reason, prompt_tokens, completion_tokens, round, checkpoint >> 32 AS server, "at", size,
           {_CUT_OFF} AS cut_off
    FROM (
        FROM usable ANTI JOIN contested ON hash(key) = hashed
        UNION ALL
        FROM usable SEMI JOIN contested ON hash(key) = hashed
        QUALIFY row_number() OVER (PARTITION BY key ORDER BY round DESC, written, checkpoint, "at") = 1
    )
"""


class Wanted(NamedTuple):
    """What a stored reply must be like to serve a job."""

    max_tokens: int = 0
    """See `Mode.max_tokens`."""
    texts: int = 0
    """How many texts a reply has, for a job that has no use for one in which the model got to write none."""


class Index:
    """All of its state is in `folder`. Call `select`, `copy_notes`, `refresh` and `load`, in that order."""

    def __init__(self, cache: ModelCache, folder: Path) -> None:
        self.cache = cache
        self._copies = folder / "answers"
        self._filter, self._selected_for = self._copies / "filter.npy", self._copies / "selected-for"
        self.payloads = self._copies / "payloads"
        """A blob file."""
        self.notes = folder / "fresh"
        """The notes of fresh runs, as they stood when this run planned: a later one takes no answer from it."""

    def select(self, keys: Iterable[pa.Array], count: int, plan_folder: Path | None = None) -> None:
        """Starts again, for these keys: `count` of them at most. It may also copy a few answers to others."""
        shutil.rmtree(self._copies, ignore_errors=True)
        self._copies.mkdir(parents=True)
        KeyFilter.of(keys, count).save(self._filter)
        if plan_folder:
            self._selected_for.write_bytes(bytes(plan_folder))

    def select_plan(self, plan_folder: Path) -> None:
        """Selects the keys in the plan's `keys.parquet`, unless that plan was made with this index."""
        if not self._selected_for.exists() or self._selected_for.read_bytes() != bytes(plan_folder):
            with pq.ParquetFile(plan_folder / "keys.parquet") as file:
                keys = (batch["key"] for batch in file.iter_batches(columns=["key"]))
                self.select(keys, file.metadata.num_rows, plan_folder)

    def copy_notes(self) -> list[FreshNote]:
        return copy_fresh_notes(self.cache, self.notes, KeyFilter.load(self._filter))

    def refresh(self) -> None:
        """Copies the selected keys' answers from the files that it has not seen yet."""
        selected, seen_file = KeyFilter.load(self._filter), self._copies / "seen.json"
        seen = set(json.loads(seen_file.read_text())) if seen_file.exists() else set()
        part = self._copies / f"{len(self._parts())}.parquet"
        with (
            self.payloads.open("ab") as payloads,
            pq.ParquetWriter(part, _SCHEMA, **PARQUET_TO_SORT | {"use_dictionary": REPETITIVE}) as writer,
            write_behind() as behind,
        ):
            for source in self.cache.read_all(seen, Probe("key", lambda keys: bool(selected.may_hold(keys).any()))):
                for group in range(source.num_row_groups):
                    table = source.read_row_group(group)
                    is_selected = selected.may_hold(table["key"].combine_chunks())
                    if not is_selected.any():
                        continue
                    table = table if is_selected.all() else table.filter(is_selected)
                    values = table["payload"].combine_chunks()
                    sizes = pc.binary_length(values).to_numpy()
                    offsets = payloads.tell() + np.cumsum(sizes) - sizes
                    payloads.write(values.buffers()[2][: sizes.sum()])
                    described = pa.table([*table.select(_COLUMNS).columns, offsets, sizes], schema=_SCHEMA)
                    behind(writer.write_table, described)
        seen_file.write_text(json.dumps(sorted(seen)))

    def load(self, database: duckdb.DuckDBPyConnection, wanted: Wanted) -> None:
        """Creates the view `answers`: for each key, the one answer that serves the job.

        The view `usable` has all that would serve, and the table `floors` the lowest round of keys that `fresh` asked.
        """
        notes = list(self.notes.glob("*.parquet"))
        load_floors(database, notes)
        stored = database.read_parquet(self._parts()).filter(_USABLE.format(limit=wanted.max_tokens))
        if wanted.texts:
            blank_size = len(orjson.dumps([""] * wanted.texts))
            stored = stored.filter(_NOT_BLANK.format(blank_size=blank_size, texts=wanted.texts))
        stored.filter(_ENDED_WELL).create_view("stored")
        database.execute(f"CREATE VIEW usable AS {_NOT_RETIRED if notes else 'FROM stored'}")
        database.execute(_ANSWERS)

    def as_stored(self, usable: pa.RecordBatch) -> pa.RecordBatch:
        """Rows of the view `usable`, with their payloads, as `ModelCache.write` takes them."""
        payloads = read_blobs(self.payloads, usable["at"].to_pylist(), usable["size"].to_pylist())
        return pa.record_batch(
            [payloads if name == "payload" else usable[name] for name in SCHEMA.names], schema=SCHEMA
        )

    def highest_round(self, database: duckdb.DuckDBPyConnection) -> int:
        """Of all of the model's answers, selected or not."""
        selected = database.read_parquet(self._parts()).max("round").fetchall()[0][0] or 0
        higher = self.cache.read_all(set(), Probe("round", lambda rounds: _most(rounds) > selected))
        return max([selected, *(_most(source.read(["round"])["round"]) for source in higher)])

    def _parts(self) -> list[str]:
        return [literal_path(path) for path in self._copies.iterdir() if path.suffix == ".parquet"]


def _most(rounds: pa.Array | pa.ChunkedArray) -> int:
    return pc.max(rounds).as_py() or 0
