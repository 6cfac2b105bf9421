"""Columns written to the scratch folder, for the questions that need all of their values at once."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util import sql

_BLOCK = 1 << 20


class Keys:
    """A 128-bit digest of each row's values. A row's position is its place among the rows given."""

    def __init__(self, frames: Iterable[pd.DataFrame], folder: Path, wanted: Sequence[Any] = ()) -> None:
        self._folder = folder
        self._file = folder / "keys.parquet"
        self.count = 0
        schema = pa.schema({"position": pa.int64(), "row": pa.int64(), "wanted": pa.bool_(), "key": pa.string()})
        with sql.connect(folder) as database, pq.ParquetWriter(self._file, schema, use_dictionary=False) as writer:
            database.execute("SET preserve_insertion_order = true")
            for frame in frames:
                parts = {f"part{i}": _comparable(series) for i, (_, series) in enumerate(frame.items())}
                digests = " || ".join(f"coalesce(md5({name}::VARCHAR), '-')" for name in parts)
                database.register("parts", pa.table(parts))
                keys: pa.Table = database.execute(f"SELECT md5({digests}) FROM parts").to_arrow_table()
                positions = np.arange(self.count, self.count + len(frame))
                flags = frame.iloc[:, 0].isin(wanted).to_numpy() if wanted else np.zeros(len(frame), bool)
                writer.write_table(pa.table([positions, frame.index.to_numpy(), flags, keys[0]], schema=schema))
                self.count += len(frame)

    def repeated(self) -> Iterator[pa.RecordBatch]:
        """The position and row of each value that occurs more than once, in order."""
        repeats = "SELECT key FROM keys GROUP BY key HAVING count(*) > 1"
        return self._ask(f"SELECT position, row FROM keys WHERE key IN ({repeats}) ORDER BY position")

    def distinct(self) -> int:
        return self._column("SELECT count(*) FROM (SELECT key FROM keys GROUP BY key)")[0]

    def most_common(self, limit: int) -> list[int]:
        """The first positions of the values that tie for most common, wanted ones first."""
        counts = "SELECT min(position) AS at_, bool_or(wanted) AS wanted, count(*) AS n FROM keys GROUP BY key"
        top = f"SELECT at_, n FROM ({counts}) ORDER BY n DESC, wanted DESC, at_ LIMIT {limit:d}"
        return self._column(f"SELECT at_ FROM ({top}) QUALIFY n = max(n) OVER ()")

    def _column(self, query: str) -> list[int]:
        return [value for batch in self._ask(query) for value in batch.column(0).to_pylist()]

    def _ask(self, query: str) -> Iterator[pa.RecordBatch]:
        keys = "SELECT position, row, wanted, key::UUID AS key FROM read_parquet(?)"
        return ask(f"WITH keys AS NOT MATERIALIZED ({keys}) {query}", self._file)


class Numbers:
    """Statistics by pandas' formulas, summed in blocks of a fixed size so that no digit depends on the batches."""

    def __init__(self, pieces: Iterable[pd.Series], folder: Path) -> None:
        self._raw = folder / "numbers"
        self.count = 0
        with self._raw.open("wb") as file:
            for series in pieces:
                file.write(series.to_numpy(np.float64).tobytes())
                self.count += int(series.count())

    @cached_property
    def sum(self) -> float:
        return float(sum(np.nansum(block) for block in self._blocks()))

    @property
    def mean(self) -> float:
        return self.sum / self.count if self.count else math.nan

    @property
    def stdev(self) -> float:
        if self.count < 2:
            return math.nan
        squares = (np.where(np.isnan(block), 0, (self.mean - block) ** 2).sum() for block in self._blocks())
        return math.sqrt(sum(squares) / (self.count - 1))

    @property
    def median(self) -> float:
        if not self.count:
            return math.nan
        middle = self._ranked({(self.count - 1) // 2, self.count // 2})
        return float(np.mean(list(middle.values())))

    def quantiles(self, shares: Sequence[float], method: Any) -> list[float]:
        if not self.count:
            return [math.nan] * len(shares)
        ranks = [(self.count - 1) * share for share in shares]
        if method == "nearest":
            ranks = [round(rank) for rank in ranks]
        values = self._ranked({side(rank) for rank in ranks for side in (math.floor, math.ceil)})
        pairs = [([values[math.floor(rank)], values[math.ceil(rank)]], rank % 1) for rank in ranks]
        return [float(np.quantile(pair, between, method=method)) for pair, between in pairs]

    def _blocks(self) -> Iterator[np.ndarray[Any, Any]]:
        with self._raw.open("rb") as file:
            while len(block := np.fromfile(file, np.float64, _BLOCK)):
                yield block

    def _ranked(self, ranks: set[int]) -> dict[int, float]:
        """The values at these places in ascending order."""
        file = self._raw.with_suffix(".parquet")
        with pq.ParquetWriter(file, pa.schema({"number": pa.float64()}), use_dictionary=False) as writer:
            for block in self._blocks():
                writer.write_table(pa.table({"number": block[~np.isnan(block)]}))
        found: dict[int, float] = {}
        start = 0
        for batch in ask("SELECT number FROM read_parquet(?) ORDER BY number", file):
            found |= {rank: batch.column(0)[rank - start].as_py() for rank in ranks if 0 <= rank - start < len(batch)}
            start += len(batch)
        return found


def ask(query: str, file: Path) -> Iterator[pa.RecordBatch]:
    with sql.connect(file.parent) as database:
        batches: pa.RecordBatchReader = database.execute(query, [literal_path(file)]).to_arrow_reader(100_000)
        yield from batches


def literal_path(file: Path) -> str:
    """DuckDB reads a path as a pattern."""
    return "".join(f"[{c}]" if c in "*?[" else c for c in str(file))


def _comparable(series: pd.Series) -> pa.Array:
    """Values whose text is equal exactly when pandas counts them as the same."""
    if series.dtype == object:
        return pa.array(
            [None if gone else _canonical(c) for c, gone in zip(series, series.isna(), strict=True)], "string"
        )
    array = pa.array(series + 0.0 if series.dtype.kind == "f" else series)  # Adding zero turns -0.0 into 0.0.
    return array.cast(pa.int64()) if series.dtype.kind in "mM" else array


def _canonical(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return repr(cell) if isinstance(cell, int | Decimal) else json.dumps(cell, sort_keys=True, default=repr)
