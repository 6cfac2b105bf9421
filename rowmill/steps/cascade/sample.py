"""The rows that the main model labels before the rest, and its answers to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

from rowmill._util import sql
from rowmill._util.blobs import read_blobs
from rowmill.plan import Plan
from rowmill.steps.cascade.calibration import NO_LABEL
from rowmill.store import Index

# By a hash, so that neither the input's order nor an edit elsewhere in it changes a sample. A repeated request has a
# lot for each of its rows, since the guarantee is about rows.
_LOTS = """
    SELECT row, key, sha256(key || encode('#' || row_number() OVER (PARTITION BY key ORDER BY row)))[:24] AS lot
    FROM read_parquet($keys)
"""
_UNIFORM_ROWS = "SELECT row, key, lot FROM unsampled ORDER BY lot LIMIT $size"
_UNIFORM_REQUESTS = """
    SELECT arg_min(row, lot) AS row, key, min(lot) AS lot FROM unsampled GROUP BY key ORDER BY lot LIMIT $size
"""
# Ties must not go by lot. The calibration sample takes the lowest lots that are left, and would miss the tied rows.
_MOST_DOUBTED = """
    SELECT arg_min(row, lot) AS row, key, min(lot) AS lot FROM unsampled JOIN read_parquet($doubts) USING (row)
    WHERE isfinite(doubt) GROUP BY key ORDER BY max(doubt) DESC, key LIMIT $size
"""
_UNSURE = "SELECT key FROM unsampled JOIN read_parquet($doubts) USING (row) WHERE doubt >= $limit"
_ANSWERS = 'SELECT row, "at", size FROM read_parquet($samples) LEFT JOIN answers USING (key) ORDER BY lot'


@dataclass(frozen=True)
class LabelledRows:
    ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """Positions in `choices`, or NO_LABEL where the main model has no answer."""


class Samples:
    """Each is a Parquet file with `row` and `key`, and has no key of those before it.

    `doubts` is a Parquet file with each `row` and the cheap side's `doubt` about it.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lots = plan.folder / "lots.parquet"
        self.files: list[Path] = []
        with sql.connect(plan.folder) as database:
            keys = sql.literal_path(plan.folder / "keys.parquet")
            database.sql(_LOTS, params={"keys": keys}).write_parquet(str(self._lots))

    def add_uniform(self, size: int, *, of_rows: bool) -> Path:
        """Of rows, several of which may have one request, or else of distinct requests."""
        return self._add(_UNIFORM_ROWS if of_rows else _UNIFORM_REQUESTS, size=size)

    def add_most_doubted(self, size: int, doubts: Path) -> Path:
        return self._add(_MOST_DOUBTED, size=size, doubts=sql.literal_path(doubts))

    def rest(self, doubts: Path | None, limit: float) -> Path:
        """A file with the `key` of each row that is in no sample, unless its doubt is below the limit."""
        path = self._plan.folder / "rest.parquet"
        if doubts is None:
            return self._write(path, "SELECT key FROM unsampled", {})
        return self._write(path, _UNSURE, {"doubts": sql.literal_path(doubts), "limit": limit})

    def rows_left(self) -> int:
        """Those whose request is in no sample."""
        with self._connect() as database:
            return database.sql("SELECT count(*) FROM unsampled").fetchall()[0][0]

    def read(self, files: Sequence[Path], index: Index, label_of: Callable[[bytes], int]) -> LabelledRows:
        index.refresh()
        with sql.connect(self._plan.folder) as database:
            index.load(database, self._plan.wanted)
            rows = database.sql(_ANSWERS, params={"samples": list(map(sql.literal_path, files))}).fetchall()
        ids, *places = zip(*rows, strict=True)
        labels = [NO_LABEL if one is None else label_of(one) for one in read_blobs(index.payloads, *places)]
        return LabelledRows(np.array(ids, np.int64), np.array(labels, np.int64))

    def _add(self, query: str, **params: object) -> Path:
        self.files.append(self._write(self._plan.folder / f"sample-{len(self.files)}.parquet", query, params))
        return self.files[-1]

    def _write(self, path: Path, query: str, params: dict[str, object]) -> Path:
        with self._connect() as database:
            database.sql(query, params=params).write_parquet(str(path))
        return path

    def _connect(self) -> duckdb.DuckDBPyConnection:
        """With the view `unsampled`."""
        database = sql.connect(self._plan.folder)
        rows = database.read_parquet(sql.literal_path(self._lots))
        if self.files:
            rows = rows.join(database.read_parquet(list(map(sql.literal_path, self.files))), "key", "anti")
        rows.create_view("unsampled")
        return database
