"""pandas DataFrames."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowmill.data.memory.base import Original, Reading, column_name, imported, is_instance
from rowmill.data.memory.python_columns import Column, row_group
from rowmill.data.memory.python_values import python_bytes
from rowmill.data.memory.table_columns import (
    arrow_columns,
    callers_objects,
    changed_names,
    input_rows,
    is_formatted,
    python_columns,
)
from rowmill.data.names import match_column
from rowmill.data.readers.base import RowGroup, refuse_repeated
from rowmill.data.schema import JSON, is_list
from rowmill.data.sizes import BATCH_ROWS, spans
from rowmill.data.table import Table
from rowmill.errors import InputRefused

if TYPE_CHECKING:
    import pandas as pd


class OriginalFrame(Original):
    def __init__(self, frame: "pd.DataFrame") -> None:
        self.frame = _copy(frame)

    def index_names(self) -> list[str]:
        names = self.frame.index.names
        return [column_name(name) for name in names if name is not None and name not in self.frame.columns]

    def objects(self, rows: int) -> dict[str, list[Any]]:
        columns = self.frame.iloc[:rows].items()
        return {column_name(label): series.tolist() for label, series in columns if series.dtype == object}


def read(frame: "pd.DataFrame", reading: Reading) -> Iterator[RowGroup]:
    if frame.columns.nlevels > 1:
        remedy = 'Flatten them, as in frame.columns = ["_".join(map(str, levels)) for levels in frame.columns].'
        raise InputRefused(f"{reading.name}: its column names are a MultiIndex. {remedy}")
    names = [column_name(label) for label in frame.columns]
    refuse_repeated(names, reading.name)
    levels = [column_name(name) for name in frame.index.names if name is not None]
    for column in reading.columns:
        if match_column(column, levels) and not match_column(column, names):
            raise InputRefused(f"{reading.name}: {column} is in its index, not a column. Pass frame.reset_index().")
    frame = frame.iloc[: reading.limit]
    # Converted whole, so that all slices share one copy of the categories.
    categoricals = {
        column_name(label): _column(series)
        for label, series in frame.items()
        if is_instance(series.dtype, "pandas", "CategoricalDtype")
    }
    for start in range(0, len(frame), BATCH_ROWS):
        for low, high in spans(_row_bytes(frame.iloc[start : start + BATCH_ROWS])):
            rows = slice(start + low, start + high)
            columns = {
                name: categoricals[name][rows] if name in categoricals else _column(series)
                for name, (_, series) in zip(names, frame.iloc[rows].items(), strict=True)
            }
            yield row_group(columns, range(rows.start, rows.stop), reading)


def _row_bytes(rows: "pd.DataFrame") -> NDArray[np.int64]:
    """Of the columns that are Python objects. Arrow takes the others without a copy."""
    sizes = np.zeros(len(rows), np.int64)
    for _, series in rows.items():
        if series.dtype == object or getattr(series.dtype, "storage", None) == "python":
            sizes += list(map(python_bytes, series.tolist()))
    return sizes


def _column(series: "pd.Series") -> Column:
    """As Arrow where its dtype has an Arrow type of the same meaning, and otherwise as Python values."""
    distinct = series
    if is_instance(series.dtype, "pandas", "CategoricalDtype"):
        distinct = series.cat.categories
    has_objects = distinct.dtype == object and getattr(distinct, "inferred_type", None) != "string"
    # Arrow would show January 2020 as 600.
    if not has_objects and not is_instance(distinct.dtype, "pandas", "PeriodDtype", "IntervalDtype"):
        with suppress(pa.ArrowException, TypeError, ValueError):
            return pa.array(series, from_pandas=True)
    return series.tolist()


def to_pandas(table: Table, original: Original) -> "pd.DataFrame":
    """The rows as a DataFrame. A caller's frame keeps its index, labels, dtypes and objects."""
    pandas = imported("pandas", "to_pandas()")
    if not isinstance(original, OriginalFrame):
        return pandas.DataFrame(_series(table, table.schema.names, original), index=pandas.RangeIndex(table.rows))
    rows = input_rows(table)
    frame = _copy(original.frame.iloc[slice(table.rows) if rows is None else rows])
    changed = {name: one.set_axis(frame.index) for name, one in _series(table, changed_names(table), None).items()}
    if is_formatted(table):
        return pandas.DataFrame(changed, index=frame.index)
    positions = {column_name(label): position for position, label in enumerate(frame.columns)}
    for name, series in changed.items():
        if name in positions:
            frame.isetitem(positions[name], series)
        else:
            positions[name] = len(frame.columns)
            frame.insert(len(frame.columns), name, series)
    return frame.iloc[:, [positions[name] for name in table.selected]] if table.selected else frame


def _series(table: Table, names: list[str], original: Original | None) -> dict[str, "pd.Series"]:
    """These columns of the table, in this order."""
    import pandas as pd

    schema, added = table.schema, table.added_names()
    objects = callers_objects(table, original) if original else {}
    nested = [name for name in names if name not in objects and _needs_python_values(schema.field(name).type)]
    objects |= python_columns(table, nested)
    typed = arrow_columns(table, [name for name in names if name not in objects])
    series = {}
    for name in names:
        if name in objects:
            series[name] = pd.Series(objects[name], dtype=object)
        elif name in added or typed[name].null_count:
            # An added column has one dtype, whether or not a row failed.
            series[name] = typed[name].to_pandas(types_mapper=nullable_dtype)
        else:
            series[name] = typed[name].to_pandas().copy()  # Arrow's own buffer is read-only.
    return series


def _needs_python_values(kind: pa.DataType) -> bool:
    """Arrow makes numpy arrays of lists, which suits only vectors, and floats of the integers in a struct."""
    is_vector = is_list(kind) and pa.types.is_floating(kind.value_type)
    is_nested = pa.types.is_nested(getattr(kind, "storage_type", kind))
    return kind == JSON or kind == pa.time64("ns") or (is_nested and not is_vector)


def nullable_dtype(kind: pa.DataType) -> Any:
    import pandas as pd

    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(f"{'UInt' if pa.types.is_unsigned_integer(kind) else 'Int'}{kind.bit_width}")
    return pd.BooleanDtype() if pa.types.is_boolean(kind) else None


def _copy(frame: "pd.DataFrame") -> "pd.DataFrame":
    import pandas as pd

    # From version 3, pandas copies a shared column when either side writes to it.
    return frame.copy(deep=pd.__version__.startswith("2."))
