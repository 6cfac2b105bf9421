"""The rows and columns that one check reads, as pandas frames whose dtypes do not depend on the piece."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import types

from rowmill.data import JSON
from rowmill.validation.column_types import is_json, is_text, of_json_value
from rowmill.validation.expectation import Check
from rowmill.validation.fields import CannotRun, Field, NoSuchField, encodable
from rowmill.validation.pieces import Piece, Pieces

_EXACT_IN_A_FLOAT = 2**53
# For each ignore_row_if that ignores any rows: the `how` of DataFrame.dropna.
_IGNORED_IF_NULL = {
    "all_values_are_missing": "all",
    "both_values_are_missing": "all",
    "any_value_is_missing": "any",
    "either_value_is_missing": "any",
}


@dataclass(frozen=True)
class Column:
    """A field, with what only the whole table can tell about it."""

    field: Field
    type: pa.DataType
    """For JSON: the one type of all its values, where they have one."""
    has_nulls: bool = False

    @classmethod
    def scan(cls, field: Field, pieces: Pieces) -> "Column":
        parts = (field.read(piece.columns) for piece in pieces.read([field.column]))
        if types.is_integer(field.type) or types.is_boolean(field.type):
            return cls(field, field.type, has_nulls=any(pa.array(values.cells).null_count for values in parts))
        if not is_json(field.type):
            return cls(field, field.type)
        kinds: set[type] = set()
        largest, present = 0, False
        for values in parts:
            kinds.update(map(type, values.cells))
            largest = max([largest, *(abs(cell) for cell in values.cells if type(cell) is int)])
            present |= values.present
        if field.steps and kinds and not present:
            raise NoSuchField(f"no row has the field {field}. Correct its name.")
        return cls(field, _common_type(kinds - {NoneType}, largest), has_nulls=NoneType in kinds)

    def series(self, cells: pa.Array | list[Any]) -> pd.Series:
        kind = self.type
        if isinstance(cells, list):
            cells = [encodable(cell) for cell in cells]
            if is_json(kind):
                return _objects(cells)
        array = pa.array(cells, kind)
        if is_text(kind):
            return array.cast(pa.large_string()).to_pandas()
        if types.is_floating(kind):
            return (array.cast(pa.float32()) if types.is_float16(kind) else array).to_pandas()
        whole = (types.is_integer(kind) or types.is_boolean(kind)) and not self.has_nulls
        if whole or types.is_timestamp(kind) or types.is_duration(kind):
            return array.to_pandas()
        # As floats, whole numbers beside a null would read "7.0", and large ones would run together.
        return _objects(array.to_pylist())


class Frames:
    """Each pass yields the rows that meet the check's row condition, indexed by row id. No frame is empty."""

    def __init__(self, check: Check, pieces: Pieces, fields: dict[str, Field], *, empty_is_null: bool) -> None:
        self.check = check
        self.pieces = pieces
        self.columns = {name: Column.scan(field, pieces) for name, field in fields.items()}
        self._empty_is_null = empty_is_null

    def __iter__(self) -> Iterator[pd.DataFrame]:
        condition = self.check.condition
        names = [column.field.column for column in self.columns.values()]
        frames: Iterable[pd.DataFrame] = map(self._frame, self.pieces.read(names))
        if condition and not condition.is_row_wise:
            frames = [self._concatenated(frames)]
        for frame in frames:
            selected = condition.select(frame) if condition and len(frame) else frame
            if len(selected):
                yield selected.mask(selected.eq("")) if self._empty_is_null else selected

    @property
    def first_column(self) -> Column:
        return self.columns[self.check.columns[0]]

    def without_ignored_rows(self) -> Iterator[pd.DataFrame]:
        """Only the check's own columns, and only the rows that it does not pass over for their nulls."""
        names = list(dict.fromkeys(self.check.columns))
        how = _IGNORED_IF_NULL.get(self.check.get("ignore_row_if") or "any_value_is_missing")
        for frame in self:
            kept = frame[names].dropna(how=how) if how else frame[names]
            if len(kept):
                yield kept

    def as_written(self) -> "Frames":
        """With a JSON column's values each in its own type: 4 beside 4.5."""
        other = copy(self)
        other.columns = self.columns | {self.check.columns[0]: Column(self.first_column.field, JSON)}
        return other

    def whole(self) -> pd.DataFrame:
        return self._concatenated(self)

    def _concatenated(self, frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
        if frames := list(frames):
            return pd.concat(frames)
        return pd.DataFrame({name: column.series([]) for name, column in self.columns.items()})

    def _frame(self, piece: Piece) -> pd.DataFrame:
        """A row for each row of the piece, or for each item if the check names a list's items."""
        values = {name: column.field.read(piece.columns) for name, column in self.columns.items()}
        item_rows = next((values[name].rows for name, column in self.columns.items() if column.field.list_path), None)
        series = {}
        for name, column in self.columns.items():
            series[name] = column.series(values[name].cells)
            if item_rows is not None and not column.field.list_path:
                series[name] = series[name].take(item_rows).reset_index(drop=True)
        ids = piece.ids if item_rows is None else piece.ids[item_rows]
        return pd.DataFrame(series, index=pd.RangeIndex(len(ids))).set_axis(ids)


def find_fields(check: Check, schema: pa.Schema) -> dict[str, Field]:
    """Every field that the check reads, by the name that it uses. Raises CannotRun."""
    fields = {name: Field.find(name, schema) for name in check.columns}
    if check.condition:
        for name in check.condition.columns:
            if name in schema.names or not check.condition.may_lack(name):
                fields[name] = Field.find(name, schema)
    lists = {field.list_path for field in fields.values() if field.list_path}
    if len(lists) > 1:
        raise CannotRun("it names the items of two different lists, which do not pair up. Check one list at a time.")
    return fields


def _common_type(kinds: set[type], largest: int) -> pa.DataType:
    if not kinds:
        return pa.null()
    if kinds == {int, float} and largest <= _EXACT_IN_A_FLOAT:
        return pa.float64()
    if len(kinds) > 1 or kinds & {list, dict} or largest >= 2**63:
        return JSON
    return of_json_value(kinds.pop()())


def _objects(cells: list[Any]) -> pd.Series:
    # NaN and not None, with which pandas cannot add.
    array = np.fromiter((np.nan if cell is None else cell for cell in cells), object, len(cells))
    return pd.Series(array, dtype=object)
