"""One Arrow type for each column, from every value in it. A column that no plain type holds exactly is JSON."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.data.arrays import leaf_arrays
from rowmill.data.names import match_column

JSON = pa.json_()

_EXACT_IN_A_FLOAT = 2**53
# Past these, objects are maps or trees rather than records, and Parquet readers do badly on them as structs.
_MOST_FIELDS = 256
DEEPEST_TYPE = 16
_MOST_DECIMAL_DIGITS = 38
_SCALARS = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())


class Columns:
    """The columns seen so far, in order of first appearance."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = defaultdict(_Column)
        self._first: pa.Schema | None = None

    def __len__(self) -> int:
        return len(self._columns)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def known_as(self, names: list[str]) -> list[str]:
        """These names as earlier files spelled them, so that `Text` in one file does not leave `text` empty."""
        absent = [name for name in self._columns if name not in names]
        known = [name if name in self._columns else match_column(name, absent) or name for name in names]
        return known if len(set(known)) == len(known) else names

    def see_table(self, table: pa.Table) -> None:
        if self._first is None:
            self._first = table.schema
        for field, cells in zip(table.schema, table.columns, strict=True):
            self._columns[field.name].see_cells(cells)

    def see_records(self, records: Sequence[dict[str, Any]], *, surrogates: bool) -> None:
        for name, values in _by_key(records).items():
            self._columns[name].see_values(values, surrogates)

    def see_columns(self, later: "Columns") -> None:
        """As if it had seen the values that `later` has."""
        if self._first is None:
            self._first = later._first
        for name, column in later._columns.items():
            self._columns[name].see_column(column)

    def schema(self) -> pa.Schema:
        schema = pa.schema({name: column.settled() for name, column in self._columns.items()})
        if self._first is None or (schema.names, schema.types) != (self._first.names, self._first.types):
            return schema
        # pandas and Hugging Face keep their dtypes and features in the metadata.
        return pa.schema([field.with_nullable(True) for field in self._first], self._first.metadata)


class _NoCommonType(Exception):
    pass


class _Column:
    """The narrowest type that holds all the values seen so far."""

    def __init__(self) -> None:
        self.type = pa.null()
        self.has_wide_integer = False
        self.has_integer_as_float = False
        self.has_nanoseconds = False
        self.has_mixed_time_units = False
        self._categories: pa.Array | None = None
        self._last_dictionary: pa.Array | None = None
        self._outgrows_index = False

    def settled(self) -> pa.DataType:
        if self._outgrows_index and pa.types.is_dictionary(self.type):
            return pa.dictionary(pa.int32(), self.type.value_type, self.type.ordered)
        inexact = self.has_wide_integer and self.has_integer_as_float
        inexact |= self.has_nanoseconds and self.has_mixed_time_units
        return JSON if inexact or _has_empty_struct(self.type) else self.type

    def see_cells(self, cells: pa.ChunkedArray) -> None:
        if cells.type in (pa.int64(), pa.uint64()):
            extremes = pc.min_max(cells).as_py().values()
            self.has_wide_integer |= any(abs(extreme or 0) > _EXACT_IN_A_FLOAT for extreme in extremes)
        elif cells.type.num_fields and "int64" in str(cells.type):
            self.has_wide_integer = True
        self.has_nanoseconds = self.has_nanoseconds or any(map(has_nanoseconds, cells.chunks))
        try:
            self.type = self._common(self.type, cells.type)
        except _NoCommonType:
            self.type = JSON
        if pa.types.is_dictionary(self.type) and self.type == cells.type and self.type.index_type.bit_width < 32:
            for chunk in cells.chunks:
                self._see_categories(chunk.dictionary)

    def see_column(self, other: "_Column") -> None:
        self.has_wide_integer |= other.has_wide_integer
        self.has_integer_as_float |= other.has_integer_as_float
        self.has_nanoseconds |= other.has_nanoseconds
        self.has_mixed_time_units |= other.has_mixed_time_units
        self._outgrows_index |= other._outgrows_index
        try:
            self.type = self._common(self.type, other.type)
        except _NoCommonType:
            self.type = JSON
        if self.type == other.type and pa.types.is_dictionary(self.type) and other._categories is not None:
            self._see_categories(other._categories)

    def _see_categories(self, dictionary: pa.Array) -> None:
        """pandas gives each file the narrowest index for its own categories, which may not do for those of all."""
        if self._outgrows_index or (self._last_dictionary is not None and dictionary.equals(self._last_dictionary)):
            return
        earlier = [] if self._categories is None else [self._categories]
        self._last_dictionary, self._categories = dictionary, pc.unique(pa.concat_arrays([*earlier, dictionary]))
        self._outgrows_index = len(self._categories) >= 2 ** (self.type.index_type.bit_width - 1)

    def see_values(self, values: list[Any], surrogates: bool) -> None:
        try:
            if self.type != JSON:
                self.type = self._common(self.type, self._infer(values, surrogates, 0))
        except (_NoCommonType, UnicodeEncodeError):
            self.type = JSON

    def _infer(self, values: list[Any], surrogates: bool, depth: int) -> pa.DataType:
        kinds = set(map(type, values)) - {type(None)}
        if not kinds:
            return pa.null()
        if int in kinds and kinds <= {int, float}:
            return self._infer_number(values, has_floats=float in kinds)
        if len(kinds) > 1 or depth > DEEPEST_TYPE:
            raise _NoCommonType
        if kinds == {list}:
            items = list(chain.from_iterable(filter(None, values)))
            return pa.list_(self._infer(items, surrogates, depth + 1))
        if kinds == {dict}:
            fields = _by_key(list(filter(None, values)))
            if len(fields) > _MOST_FIELDS:
                raise _NoCommonType
            return pa.struct({key: self._infer(inner, surrogates, depth + 1) for key, inner in fields.items()})
        if surrogates and kinds == {str}:
            "".join(filter(None, values)).encode()  # Raises UnicodeEncodeError for a lone surrogate.
        return _SCALARS[kinds.pop()]

    def _infer_number(self, values: list[Any], *, has_floats: bool) -> pa.DataType:
        integers = [value for value in values if type(value) is int]
        low, high = min(integers), max(integers)
        self.has_wide_integer |= max(-low, high) > _EXACT_IN_A_FLOAT
        self.has_integer_as_float |= has_floats
        if low < -(2**63) or high >= 2**63:
            raise _NoCommonType
        return pa.float64() if has_floats else pa.int64()

    def _common(self, one: pa.DataType, other: pa.DataType) -> pa.DataType:
        types = pa.types
        if one == other or types.is_null(other):
            return one
        if types.is_null(one):
            return other
        # INT96 files of one dataset differ so when only some have a date that nanoseconds cannot hold.
        if in_microseconds(one) == in_microseconds(other):
            self.has_mixed_time_units = True
            return in_microseconds(one)
        if types.is_dictionary(one) or types.is_dictionary(other):
            return self._common(*(kind.value_type if types.is_dictionary(kind) else kind for kind in (one, other)))
        if one in _TEXTS and other in _TEXTS:
            return pa.large_string()
        if types.is_struct(one) and types.is_struct(other):
            fields = {field.name: field.type for field in one}
            for field in other:
                fields[field.name] = self._common(fields.get(field.name, pa.null()), field.type)
            if len(fields) > _MOST_FIELDS:
                raise _NoCommonType
            return pa.struct(fields)
        if is_list(one) and is_list(other):
            return pa.list_(self._common(one.value_type, other.value_type))
        if all(types.is_integer(kind) or types.is_floating(kind) for kind in (one, other)):
            if types.is_floating(one) or types.is_floating(other):
                self.has_integer_as_float |= types.is_integer(one) or types.is_integer(other)
                return pa.float64()
            if pa.uint64() not in (one, other):
                return pa.int64()
        if types.is_decimal128(one) and types.is_decimal128(other):
            scale = max(one.scale, other.scale)
            precision = scale + max(one.precision - one.scale, other.precision - other.scale)
            if precision <= _MOST_DECIMAL_DIGITS:
                return pa.decimal128(precision, scale)
        raise _NoCommonType


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def leaves(kind: pa.DataType) -> list[pa.DataType]:
    """The types at the bottom of a nested one, or the type itself."""
    if pa.types.is_dictionary(kind):
        return leaves(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and kind != JSON:
        return leaves(kind.storage_type)
    return [leaf for index in range(kind.num_fields) for leaf in leaves(kind.field(index).type)] or [kind]


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The same lists, structs and maps, with `change` applied to each other type in them."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(with_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct([changed(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(changed(kind.value_field))
    if is_list(kind):
        return pa.list_(changed(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def in_microseconds(kind: pa.DataType) -> pa.DataType:
    """With timestamps in microseconds where they are in nanoseconds."""
    return with_leaves(kind, lambda leaf: pa.timestamp("us", leaf.tz) if _is_in_nanoseconds(leaf) else leaf)


def _is_in_nanoseconds(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.unit == "ns")


def has_nanoseconds(cells: pa.Array) -> bool:
    times = (leaf for leaf in leaf_arrays(cells) if _is_in_nanoseconds(leaf.type))
    return any((leaf.cast(pa.int64()).drop_null().to_numpy() % 1000).any() for leaf in times)


def _has_empty_struct(kind: pa.DataType) -> bool:
    # Parquet cannot hold one.
    return any(map(pa.types.is_struct, leaves(kind)))


def _by_key(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key's values. Where a record lacks a key, there may or may not be a None for it."""
    keys = dict.fromkeys(chain.from_iterable(records))
    is_dense = len(keys) * len(records) <= 4 * sum(map(len, records))
    if is_dense:
        return {key: list(map(dict.get, records, repeat(key))) for key in keys}
    sparse: dict[str, list[Any]] = defaultdict(list)
    for record in records:
        for key, value in record.items():
            sparse[key].append(value)
    return sparse
