"""The rows and columns that one check judges, as pandas frames whose dtypes do not depend on the batch."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import types

from rowmill.data import JSON
from rowmill.validation.column_copy import ColumnCopy
from rowmill.validation.column_types import is_json, is_text, of_json_value
from rowmill.validation.expectation import Check
from rowmill.validation.fields import CannotRun, Field, NoSuchField, encodable

_EXACT_IN_A_FLOAT = 2**53


@dataclass(frozen=True)
class Column:
    """A field, with what only the whole table can tell about it."""

    field: Field
    type: pa.DataType
    """For JSON: the one type of all its values, where they have one."""
    has_nulls: bool = False

    @classmethod
    def survey(cls, field: Field, table: ColumnCopy) -> "Column":
        pieces = (field.read(piece) for piece, _ in table.pieces([field.column]))
        if types.is_integer(field.type) or types.is_boolean(field.type):
            return cls(field, field.type, any(pa.array(values.cells).null_count for values in pieces))
        if not is_json(field.type):
            return cls(field, field.type)
        kinds: set[type] = set()
        largest, present = 0, False
        for values in pieces:
            kinds.update(map(type, values.cells))
            largest = max([largest, *(abs(cell) for cell in values.cells if type(cell) is int)])
            present |= values.present
        if field.steps and kinds and not present:
            raise NoSuchField(f"no row has the field {field}. Correct its name.")
        return cls(field, _common_type(kinds - {type(None)}, largest), type(None) in kinds)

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
    """Each pass yields the rows that meet the check's row condition, indexed by row number. No frame is empty."""

    def __init__(
        self, check: Check, table: ColumnCopy, fields: dict[str, Field], *, empty_is_null: bool = False
    ) -> None:
        self.check = check
        self.table = table
        self._empty_is_null = empty_is_null
        self.columns = {name: Column.survey(field, table) for name, field in fields.items()}

    def __iter__(self) -> Iterator[pd.DataFrame]:
        condition = self.check.condition
        read = list(dict.fromkeys(column.field.column for column in self.columns.values()))
        frames: Iterable[pd.DataFrame] = (self._frame(*piece) for piece in self.table.pieces(read))
        if condition and not condition.row_by_row:
            frames = [self._concatenated(frames)]
        for frame in frames:
            chosen = condition.select(frame) if condition and len(frame) else frame
            if len(chosen):
                yield chosen.mask(chosen.eq("")) if self._empty_is_null else chosen

    @property
    def subject(self) -> Column:
        return self.columns[self.check.columns[0]]

    def series(self) -> Iterator[pd.Series]:
        """The check's one column, nulls included."""
        return (frame[self.check.columns[0]] for frame in self)

    def as_written(self) -> "Frames":
        """With a JSON column's values each in its own type: 4 beside 4.5."""
        other = copy(self)
        other.columns = self.columns | {self.check.columns[0]: Column(self.subject.field, JSON)}
        return other

    def whole(self) -> pd.DataFrame:
        return self._concatenated(self)

    def empty(self) -> pd.DataFrame:
        return pd.DataFrame({name: column.series([]) for name, column in self.columns.items()})

    def _concatenated(self, frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(list(frames) or [self.empty()])

    def _frame(self, piece: pa.Table, rows: np.ndarray[Any, Any]) -> pd.DataFrame:
        read = {name: column.field.read(piece) for name, column in self.columns.items()}
        items = [values.rows for name, values in read.items() if self.columns[name].field.lists]
        series = {}
        for name, column in self.columns.items():
            series[name] = column.series(read[name].cells)
            if items and not column.field.lists:
                series[name] = series[name].take(items[0]).reset_index(drop=True)
        index = rows[items[0]] if items else rows
        return pd.DataFrame(series, index=pd.RangeIndex(len(index))).set_axis(index)


def find_fields(check: Check, schema: pa.Schema) -> dict[str, Field]:
    """Every field that the check reads, by the name that it uses. Raises CannotRun."""
    fields = {name: Field.find(name, schema) for name in check.columns}
    if check.condition:
        for name in check.condition.columns:
            if name in schema.names or not check.condition.may_lack(name):
                fields[name] = Field.find(name, schema)
    if len({field.lists for field in fields.values()} - {()}) > 1:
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
