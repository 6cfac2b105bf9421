"""What `fresh` leaves in the store: the keys that it asked again, and the round that retires their answers."""

import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util.files import Location
from rowmill._util.sql import PLAIN_PARQUET, literal_path
from rowmill.errors import StorageError
from rowmill.store.key_filter import KeyFilter
from rowmill.store.model_cache import ModelCache

ROUNDS_PER_FRESH = 1024
"""A fresh run's round is a multiple of this. The rounds between are `retry_invalid`'s."""

_FOLDER = "fresh"
_NAME = re.compile(r"(\d+)-([0-9a-f]{16})-([0-9a-f]{16})-(\d+)\.parquet")


@dataclass(frozen=True)
class FreshNote:
    """A Parquet file of `key` and `round`. The note's own `round` is the highest that it may hold."""

    file: Location
    round: int
    output: str
    run: str
    made: int
    """Microseconds since 1970."""
    finished: bool = False
    """Whether a run got to the end of its keys. Until then, `fresh` goes on with their rounds."""
    finished_for: frozenset[str] = frozenset()
    """Other outputs whose runs got to the end of the keys that they share with it."""

    @classmethod
    def new(cls, cache: ModelCache, round: int, output: str, run: str) -> "FreshNote":
        """`output` and `run` are 16 hex digits each."""
        made = time.time_ns() // 1000
        return cls(cache.folder / _FOLDER / f"{round}-{output}-{run}-{made}.parquet", round, output, run, made)

    def finish(self, only_for: str | None = None) -> None:
        self._marker(only_for).write(b"")

    def delete(self) -> None:
        self.file.delete()
        for output in (None, *self.finished_for):
            self._marker(output).delete()

    def _marker(self, output: str | None) -> Location:
        return self.file.parent / (f"{self.file.name}.done-{output}" if output else f"{self.file.name}.done")


def fresh_notes(cache: ModelCache) -> list[FreshNote]:
    folder = cache.folder / _FOLDER
    names, notes = folder.list(), []
    for name in sorted(names):
        if match := _NAME.fullmatch(name):
            outputs = frozenset(other.rpartition("-")[2] for other in names if other.startswith(f"{name}.done-"))
            round, made = int(match[1]), int(match[4])
            notes.append(FreshNote(folder / name, round, match[2], match[3], made, f"{name}.done" in names, outputs))
    return notes


def copy_fresh_notes(cache: ModelCache, folder: Path, selected: KeyFilter | None = None) -> list[FreshNote]:
    """Into `folder`, under their own names. Call it before reading answers: pruning removes a note after them.

    Of a finished note, only the `selected` keys are copied.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    copied = []
    for note in fresh_notes(cache):
        try:
            with note.file.open() as source, (folder / note.file.name).open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 20)
            pq.read_metadata(folder / note.file.name)
            if selected and note.finished:
                _narrow(folder / note.file.name, selected)
        except FileNotFoundError:
            continue
        except pa.ArrowInvalid as error:
            raise StorageError(
                f"{note.file} is damaged. It lists the answers that a fresh run retired. Restore it, or delete it and "
                "run with fresh again."
            ) from error
        copied.append(note)
    return copied


def _narrow(copy: Path, selected: KeyFilter) -> None:
    whole = copy.rename(copy.with_suffix(".whole"))
    with pq.ParquetFile(whole) as source, pq.ParquetWriter(copy, source.schema_arrow, **PLAIN_PARQUET) as writer:
        for batch in source.iter_batches():
            writer.write_batch(batch.filter(selected.may_hold(batch["key"])))
    whole.unlink()


def load_floors(database: duckdb.DuckDBPyConnection, notes: list[Path]) -> None:
    """Creates the table `floors`: for each key in these notes, the lowest round that is not retired."""
    database.execute("CREATE OR REPLACE TABLE floors (key BLOB, floor INTEGER)")
    if notes:
        files = {"notes": [literal_path(path) for path in notes]}
        database.execute("INSERT INTO floors SELECT key, max(round) FROM read_parquet($notes) GROUP BY key", files)
