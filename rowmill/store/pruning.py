"""Shows what a store holds, and removes the answers that no output uses."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill.store.cluster_folders import remove_abandoned_cluster_folders
from rowmill.store.compaction import compact, rewrite
from rowmill.store.fresh_notes import FreshNote, copy_fresh_notes, load_floors
from rowmill.store.gc_roots import forget_gc_roots, gc_roots
from rowmill.store.model_cache import Damaged, ModelCache
from rowmill.store.store import Store

_DAY = 86_400_000_000
_ANSWERS = pa.schema(
    {
        "file": pa.int64(),
        "position": pa.int64(),
        "bytes": pa.float64(),
        "key": pa.binary(),
        "written": pa.int64(),
        "round": pa.int32(),
    }
)
_UNUSED = """
    INSERT INTO unused
    SELECT file, position, written, bytes FROM read_parquet($answers) AS answers
    ANTI JOIN read_parquet($used) AS used USING (key)
    UNION
    SELECT file, position, written, bytes FROM read_parquet($answers) JOIN floors USING (key) WHERE round < floor
"""
_RETIRED = """
    SELECT count(*) FROM read_parquet($answers) AS answers JOIN read_parquet($note) AS note USING (key)
    WHERE answers.round < note.round
"""


@dataclass
class Contents:
    """Of one model's cache. Times are microseconds since 1970."""

    cache: ModelCache
    files: int = 0
    bytes: int = 0
    answers: int = 0
    unused: int = 0
    outputs: int = 0
    newest: int | None = None
    damaged: list[str] = field(default_factory=list)
    spent_notes: list[FreshNote] = field(default_factory=list)
    """Of finished fresh runs, with no retired answer left to hold back."""


@dataclass(frozen=True)
class Pruned:
    answers: int
    bytes: int
    """An estimate, from each file's mean size of an answer."""
    damaged: int
    bytes_left: int


class Inventory:
    """One reading of a whole store. With `forget_after`, outputs that have not run for so many days protect nothing."""

    def __init__(self, store: Store, scratch: Path, forget_after: float | None = None) -> None:
        self._now = time.time_ns() // 1000
        self._root, self._scratch = store.root, scratch
        self._forget_before = 0 if forget_after is None else self._now - forget_after * _DAY
        self._database: duckdb.DuckDBPyConnection = sql.connect(scratch)
        self._database.execute("CREATE TABLE unused (file BIGINT, position BIGINT, written BIGINT, bytes DOUBLE)")
        self._files: list[tuple[ModelCache, str]] = []
        self.contents = [self._read(cache) for cache in store.model_caches()]

    def prune(self, older_than: float, max_bytes: int | None, *, dry_run: bool) -> Pruned:
        """Drops unused answers past an age in days, and then younger ones, oldest first, until the store fits."""
        total, old_before = sum(contents.bytes for contents in self.contents), self._now - older_than * _DAY
        self._database.execute(
            """
            CREATE OR REPLACE TABLE removable AS SELECT * FROM unused
            QUALIFY written <= $before OR sum(bytes) OVER (ORDER BY written, file, position) - bytes < $excess
            """,
            {"before": old_before, "excess": 0 if max_bytes is None else total - max_bytes},
        )
        by_file = self._database.sql("SELECT file, count(*), sum(bytes) FROM removable GROUP BY file").fetchall()
        freed = round(sum(size for _, _, size in by_file))
        damaged = sum(len(contents.damaged) for contents in self.contents)
        left = total - freed
        if not dry_run:
            remove_abandoned_cluster_folders(self._root)
            for number, _, _ in by_file:
                self._drop_from(number)
            left = sum(sum(self._tidy(contents, old_before).values()) for contents in self.contents)
        return Pruned(sum(count for _, count, _ in by_file), freed, damaged, left)

    def _drop_from(self, number: int) -> None:
        cache, name = self._files[number]
        removable = self._database.sql("SELECT position FROM removable WHERE file = ?", params=[number]).fetchnumpy()
        rewrite(cache, [name], keep=lambda answers: ~np.isin(np.arange(len(answers)), removable["position"]))

    def _tidy(self, contents: Contents, old_before: float) -> dict[str, int]:
        for name in contents.damaged:
            (contents.cache.folder / name).delete()
        # Not in the pruning that removes their answers: a compaction at the same time could write those again.
        for note in contents.spent_notes:
            if note.made <= old_before:
                note.delete()
        forget_gc_roots(contents.cache, self._forget_before)
        return compact(contents.cache)

    def _read(self, cache: ModelCache) -> Contents:
        contents, answers, used = Contents(cache), self._scratch / "answers.parquet", self._scratch / "used.parquet"
        # A fresh run that has not finished may yet be withdrawn.
        copies = self._scratch / "fresh"
        notes = {note: copies / note.file.name for note in copy_fresh_notes(cache, copies) if note.finished}
        load_floors(self._database, list(notes.values()))
        with pq.ParquetWriter(answers, _ANSWERS) as writer:
            for name, size in cache.files().items():
                try:
                    table = cache.read(name).read(["key", "written", "round"])
                except FileNotFoundError:
                    continue
                except Damaged:
                    contents.damaged.append(name)
                    continue
                count = len(table)
                numbers = [np.full(count, len(self._files)), np.arange(count), np.full(count, size / count)]
                writer.write_table(pa.table([*numbers, *table.columns], schema=_ANSWERS))
                self._files.append((cache, name))
                contents.files, contents.bytes = contents.files + 1, contents.bytes + size
        # After the answers: a run writes its root before it asks, so every answer seen has its root by now.
        contents.outputs = self._copy_gc_roots(cache, used)
        paths = {"answers": sql.literal_path(answers)}
        contents.answers, contents.newest = self._database.sql(
            "SELECT count(*), max(written) FROM read_parquet($answers)", params=paths
        ).fetchall()[0]
        (contents.unused,) = self._database.execute(_UNUSED, paths | {"used": sql.literal_path(used)}).fetchall()[0]
        for note, copy in notes.items():
            if self._database.execute(_RETIRED, paths | {"note": sql.literal_path(copy)}).fetchall() == [(0,)]:
                contents.spent_notes.append(note)
        return contents

    def _copy_gc_roots(self, cache: ModelCache, target: Path) -> int:
        """Returns how many outputs have one. Lists until it finds no new one: a run replaces its root with another."""
        owners, seen = set(), set()
        with pq.ParquetWriter(target, pa.schema({"key": pa.binary()})) as writer:
            while new := [file for file, made in gc_roots(cache) if made >= self._forget_before and file not in seen]:
                for file in new:
                    seen.add(file)
                    with suppress(FileNotFoundError), file.open() as source:
                        for batch in pq.ParquetFile(source).iter_batches(columns=["key"]):
                            writer.write_batch(batch)
                        owners.add(file.name.partition("-")[0])
        return len(owners)
