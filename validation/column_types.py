"""Type expectations, answered from the Arrow schema: a pandas dtype changes when a column gains a null."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyarrow import types

from rowmill.errors import did_you_mean

EXPECTATIONS = (
    "expect_column_values_to_be_of_type",
    "expect_column_values_to_be_in_type_list",
    "expect_column_type_to_be",
)
Matcher = Callable[[pa.DataType], bool]


def is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    return types.is_nested(kind) and hasattr(kind, "value_type")


def is_number(kind: pa.DataType) -> bool:
    return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def _is_object(kind: pa.DataType) -> bool:
    return not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_timestamp(kind))


# Python's, NumPy's, pandas', SQL's and Spark's names, since suites are saved from all of them.
_FAMILIES: dict[str, Matcher] = {
    "int integer long short bigint smallint tinyint byte": types.is_integer,
    "float double real": types.is_floating,
    "number numeric": is_number,
    "decimal": types.is_decimal,
    "str string text varchar char nvarchar unicode": is_text,
    "bool boolean": types.is_boolean,
    "date date32": types.is_date,
    "datetime datetime64 timestamp datetimetz": types.is_timestamp,
    "time": types.is_time,
    "timedelta timedelta64 duration interval": types.is_duration,
    "bytes binary": lambda kind: types.is_binary(kind) or types.is_large_binary(kind),
    "list array ndarray": is_list,
    "dict struct map": lambda kind: types.is_struct(kind) or types.is_map(kind),
    "object o": _is_object,
}
_SIZED = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_MATCHERS = {name: matches for names, matches in _FAMILIES.items() for name in names.split()} | {
    name: pa.type_for_alias(name).equals for name in _SIZED.split()
}
_OF_JSON_VALUES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    list: pa.list_(pa.null()),
    dict: pa.struct([]),
}


def wanted(expectation: Any) -> list[str]:
    return list(getattr(expectation, "type_list", None) or [getattr(expectation, "type_", None) or ""])


def matcher(names: list[str]) -> Matcher:
    """Unknown names are passed over, as Great Expectations does, unless all of them are unknown."""
    plain = [re.sub(r"(_|d?type|[\[(].*)$", "", name.lower()) for name in names]
    found = [_MATCHERS[name] for name in plain if name in _MATCHERS]
    if not found:
        hint = did_you_mean(plain[0], _MATCHERS) or " Use int, float, str, bool, date, datetime, list or dict"
        raise ValueError(f"there is no type {' or '.join(names) or 'named'}.{hint}")
    return lambda kind: any(matches(kind) for matches in found)


def of_json_value(value: object) -> pa.DataType:
    return _OF_JSON_VALUES[type(value)]


def in_words(kind: pa.DataType) -> str:
    return "text" if is_text(kind) else "of mixed types" if is_json(kind) else str(kind)
