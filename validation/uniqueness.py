"""Repeated values, found by DuckDB among 128-bit digests, so that memory does not grow with the table."""

import json
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill.validation.findings import Finding, UnexpectedRows
from rowmill.validation.frames import Frames
from rowmill.validation.results import FIRST_ROWS

EXPECTATIONS = ("expect_column_values_to_be_unique", "expect_compound_columns_to_be_unique")

# The position counts the values that are checked. The items of one list share a row id.
_DIGESTS = pa.schema({"position": pa.int64(), "id": pa.int64(), "digest": pa.string()})
_REPEATED = """
    WITH digests AS NOT MATERIALIZED (SELECT position, id, digest::UUID AS digest FROM read_parquet(?))
    SELECT position, id FROM digests
    WHERE digest IN (SELECT digest FROM digests GROUP BY digest HAVING count(*) > 1)
    ORDER BY position
"""


def check_unique(frames: Frames, folder: Path) -> Finding:
    unexpected = UnexpectedRows(frames.check, folder)
    file = folder / "digests.parquet"
    first_positions: list[int] = []
    unexpected.checked = _write_digests(frames, file)
    with sql.connect(folder) as database:
        reader: pa.RecordBatchReader = database.execute(_REPEATED, [sql.literal_path(file)]).to_arrow_reader(100_000)
        for repeated in reader:
            unexpected.add_ids(repeated["id"].to_numpy())
            first_positions += repeated["position"][: FIRST_ROWS - len(first_positions)].to_pylist()
    if first_positions:
        unexpected.add_examples(_rows_at(frames.without_ignored_rows(), first_positions))
    return unexpected.finding()


def comparable(series: pd.Series) -> pa.Array:
    """Values whose text is equal exactly when pandas counts them as the same. Lists and dicts become text."""
    if series.dtype == object:
        cells = zip(series, series.isna(), strict=True)
        return pa.array([None if is_null else _canonical(cell) for cell, is_null in cells], pa.string())
    if series.dtype.kind == "f":
        return pa.array(series + 0.0)  # Adding zero turns -0.0 into 0.0.
    is_time = series.dtype.kind in "mM"
    return pa.array(series).cast(pa.int64()) if is_time else pa.array(series)


def _canonical(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return repr(cell) if isinstance(cell, int | Decimal) else json.dumps(cell, sort_keys=True, default=repr)


def _write_digests(frames: Frames, file: Path) -> int:
    """Returns how many it wrote."""
    count = 0
    with sql.connect(file.parent) as database, pq.ParquetWriter(file, _DIGESTS, use_dictionary=False) as writer:
        database.execute("SET preserve_insertion_order = true")
        for frame in frames.without_ignored_rows():
            positions = np.arange(count, count + len(frame))
            writer.write_table(pa.table([positions, frame.index.to_numpy(), _digests(database, frame)], _DIGESTS.names))
            count += len(frame)
    return count


def _digests(database: duckdb.DuckDBPyConnection, frame: pd.DataFrame) -> pa.ChunkedArray:
    columns = {f"column{number}": comparable(frame[name]) for number, name in enumerate(frame)}
    database.register("piece", pa.table(columns))
    of_each = [f"coalesce(md5({name}::VARCHAR), repeat('0', 32))" for name in columns]
    of_all = of_each[0] if len(of_each) == 1 else f"md5({' || '.join(of_each)})"
    digests: pa.Table = database.execute(f"SELECT {of_all} FROM piece").to_arrow_table()
    return digests.column(0)


def _rows_at(frames: Iterable[pd.DataFrame], positions: list[int]) -> pd.DataFrame:
    """The rows at these ascending positions among all of the frames' rows."""
    found, start = [], 0
    for frame in frames:
        end = start + len(frame)
        if here := [position - start for position in positions if start <= position < end]:
            found.append(frame.iloc[here])
        if end > positions[-1]:
            break
        start = end
    return pd.concat(found)
