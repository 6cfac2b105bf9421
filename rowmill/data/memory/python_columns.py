"""Turns a column of Python values into Arrow: of their own type where they have one, and otherwise as JSON."""

import datetime as dt
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rowmill.data.cells import to_arrow
from rowmill.data.memory.base import Reading
from rowmill.data.memory.python_values import Unreadable, is_image, plain_cell
from rowmill.data.readers.base import Broken, RowGroup
from rowmill.data.schema import DEEPEST_TYPE, JSON

Column: TypeAlias = pa.Array | pa.ChunkedArray | list[Any]


def row_group(columns: Mapping[str, Column], rows: range, reading: Reading) -> RowGroup:
    """The rows with these numbers, from columns that are either Arrow already or lists of Python values."""
    used = reading.used(list(columns))
    arrays: dict[str, pa.Array | pa.ChunkedArray] = {}
    broken: dict[int, Broken] = {}
    for name, column in columns.items():
        if not isinstance(column, list):
            arrays[name] = column
            continue
        cells = []
        for index, value in enumerate(_images_alike(column)):
            try:
                cells.append(plain_cell(value, is_used=name in used))
            except Unreadable as error:
                cells.append(None)
                broken.setdefault(index, error.broken(name))
        arrays[name] = _array(cells)
    return RowGroup(pa.table(arrays), rows, broken)


def _images_alike(values: list[Any]) -> list[Any]:
    """Gives one shape to a column that has both images and the paths or URLs of images."""
    one_of_each_type = {type(value): value for value in values}
    if str not in one_of_each_type or not any(map(is_image, one_of_each_type.values())):
        return values
    return [
        {"bytes": None, "path": value} if isinstance(value, str) else {"bytes": value, "path": None} for value in values
    ]


def _array(cells: list[Any]) -> pa.Array | pa.ChunkedArray:
    if _have_one_type(cells, 0):
        # Arrow has no integer beyond 64 bits, and no text with a lone surrogate.
        with suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
            return pa.array(cells, from_pandas=True)
    return to_arrow(cells, JSON)


def _have_one_type(cells: list[Any], depth: int) -> bool:
    """Arrow would take more, and change it: 1 beside 2.5 becomes 1.0, and a time beside a date loses its hour."""
    present = [cell for cell in cells if cell is not None]
    kinds = set(map(type, present))
    if len(kinds) > 1 or depth > DEEPEST_TYPE:
        return False
    if kinds == {list}:
        return _have_one_type(list(chain.from_iterable(present)), depth + 1)
    if kinds == {dict}:
        keys = dict.fromkeys(chain.from_iterable(present))
        # A struct gives all cells the same keys in one order. JSON does not, but would turn an image's bytes into text.
        if not keys or ("bytes" not in keys and len(set(map(tuple, present))) > 1):
            return False
        return all(_have_one_type([cell.get(key) for cell in present], depth + 1) for key in keys)
    if kinds == {np.ndarray}:
        return len({cell.dtype for cell in present}) == 1
    if kinds == {dt.datetime}:
        return len({str(cell.tzinfo) for cell in present}) == 1
    if kinds == {dt.time}:
        return not any(cell.tzinfo for cell in present)
    return True
