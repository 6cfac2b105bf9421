"""Polars DataFrames and LazyFrames."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowmill.data.cells import to_python
from rowmill.data.memory.base import Original, Reading, imported
from rowmill.data.memory.python_columns import Column, row_group
from rowmill.data.memory.table_columns import (
    arrow_columns,
    as_json_text,
    changed_names,
    input_rows,
    is_formatted,
    without_extensions,
)
from rowmill.data.readers.base import RowGroup
from rowmill.data.sizes import BATCH_ROWS, spans
from rowmill.data.table import Table
from rowmill.errors import InputRefused

if TYPE_CHECKING:
    import polars as pl


class OriginalFrame(Original):
    def __init__(self, frame: "pl.DataFrame") -> None:
        self.frame = frame.clone()

    def objects(self, rows: int) -> dict[str, list[Any]]:
        return {series.name: series.to_list() for series in self.frame.head(rows) if series.dtype.is_object()}


class OriginalQuery(Original):
    """Kept only for its dtypes: running a LazyFrame again might give other rows."""

    def __init__(self, query: "pl.LazyFrame") -> None:
        self.query = query.clone()


def read(frame: "pl.DataFrame", reading: Reading) -> Iterator[RowGroup]:
    frame = frame.slice(0, reading.limit)
    for start in range(0, len(frame), BATCH_ROWS):
        for low, high in spans(_row_bytes(frame.slice(start, BATCH_ROWS))):
            columns = {series.name: _column(series) for series in frame.slice(start + low, high - low)}
            yield row_group(columns, range(start + low, start + high), reading)


def _row_bytes(rows: "pl.DataFrame") -> NDArray[np.int64]:
    """Of the text and binary columns, which Polars copies to give them as Arrow."""
    import polars as pl

    sizes = np.zeros(len(rows), np.int64)
    for series in rows:
        if series.dtype in (pl.String, pl.Binary):
            sizes += series.cast(pl.Binary).bin.size().fill_null(0).to_numpy().astype(np.int64)
    return sizes


def read_lazy(query: "pl.LazyFrame", reading: Reading) -> Iterator[RowGroup]:
    import polars as pl

    try:
        frame = query.slice(0, reading.limit).collect()
    except (pl.exceptions.PolarsError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputRefused(f"{reading.name}: its query failed: {cause}. Check that .collect() works on it.") from error
    return read(frame, reading)


def _column(series: "pl.Series") -> Column:
    # As Arrow, an Object column would be the objects' addresses.
    if not series.dtype.is_object():
        with suppress(pa.ArrowException):  # Arrow has no Int128.
            return series.to_arrow()
    return series.to_list()


def to_polars(table: Table, original: Original) -> "pl.DataFrame":
    """The rows as a Polars DataFrame. A caller's frame keeps its dtypes, and JSON columns are text."""
    polars = imported("polars", "to_polars()")
    changed = changed_names(table)
    if isinstance(original, OriginalFrame) and not is_formatted(table):
        cells, rows = arrow_columns(table, changed), input_rows(table)
        frame = original.frame.head(table.rows) if rows is None else original.frame[rows]
        frame = frame.with_columns(_series(name, cells[name]) for name in changed)
        return frame[list(table.selected)] if table.selected else frame
    cells = arrow_columns(table, table.schema.names)
    columns = {name: _series(name, cells[name]) for name in cells.column_names}
    if isinstance(original, OriginalQuery) and not is_formatted(table):
        for name, dtype in original.query.collect_schema().items():
            if name in columns and name not in changed and columns[name].dtype != dtype:
                columns[name] = polars.Series(name, to_python(cells[name]), dtype)
    return polars.DataFrame(columns)


def _series(name: str, cells: pa.ChunkedArray) -> "pl.Series":
    import polars as pl

    try:
        return pl.Series(name, without_extensions(cells))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException):
        return pl.Series(name, as_json_text(cells))
