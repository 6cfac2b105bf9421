"""The requests that failed. They belong to one run and stay in its scratch folder, so the next run asks again."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util.sql import literal_path
from rowmill.types import Failure

_SCHEMA = pa.schema({"key": pa.binary(), "failure": pa.string()})


class FailureLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, failures: Sequence[tuple[bytes, Failure]]) -> None:
        errors = [failure.to_json() for _, failure in failures]
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._folder / uuid.uuid4().hex
        pq.write_table(pa.table([[key for key, _ in failures], errors], schema=_SCHEMA), unfinished)
        unfinished.rename(unfinished.with_suffix(".parquet"))

    def take(self) -> list[tuple[bytes, Failure]]:
        """Removes and returns what has been added, for a cluster's replica to pass on."""
        taken = []
        for path in list(self._folder.glob("*.parquet")):
            rows = pq.ParquetFile(path).read().to_pylist()
            taken += [(row["key"], Failure.from_json(row["failure"])) for row in rows]
            path.unlink()
        return taken

    def paths(self) -> list[Path]:
        return sorted(self._folder.glob("*.parquet"))

    def files(self) -> list[str]:
        """For DuckDB's `read_parquet`, which needs at least one."""
        self.add([])
        return [literal_path(path) for path in self.paths()]
