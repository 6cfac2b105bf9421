"""Applies input_schema. It runs on the table, since a later row may be what settles an earlier one's spelling."""

import datetime as dt
import heapq
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import jsontext
from rowmill.data import dates, numbers
from rowmill.data.cells import to_arrow
from rowmill.data.json_values import json_value
from rowmill.data.names import match_column
from rowmill.data.partition import Partition
from rowmill.data.readers.base import Broken, excerpt
from rowmill.data.readers.text import is_decoded
from rowmill.data.schema import JSON
from rowmill.data.table import Origin, Table
from rowmill.errors import BadJob, InputRefused, did_you_mean
from rowmill.job.settings import InputSettings
from rowmill.types import Failure

# Each name's Arrow type, and the types that already are of that kind.
_TYPES: dict[str, tuple[pa.DataType, Callable[[pa.DataType], bool]]] = {
    "str": (pa.string(), lambda kind: kind in (pa.string(), pa.large_string(), pa.string_view())),
    "int": (pa.int64(), pa.types.is_integer),
    "float": (pa.float64(), pa.types.is_floating),
    "bool": (pa.bool_(), pa.types.is_boolean),
    "date": (pa.date32(), pa.types.is_date),
    "datetime": (pa.timestamp("us"), pa.types.is_timestamp),
    "json": (JSON, pa.types.is_nested),
}
# The spellings that Arrow's own cast reads right.
_PLAIN = {"int": r"-?\d{1,18}", "float": r"-?\d{1,18}(?:\.\d+)?(?:[eE][+-]?\d\d?)?", "date": r"[12]\d{3}-\d\d-\d\d"}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "nat", "nan"}


class _Ambiguous(ValueError):
    pass


def check_type_names(schema: Mapping[str, str]) -> None:
    for column, name in schema.items():
        if name not in _TYPES:
            hint = did_you_mean(name, _TYPES)
            raise BadJob(f"input_schema.{column}: there is no type {name}. Use one of {', '.join(_TYPES)}.{hint}")


def declared_schema(table: Table, settings: InputSettings) -> pa.Schema:
    """The columns that are to be converted, under their new types."""
    return pa.schema({name: _arrow_type(table, name, kind) for name, kind in _to_convert(table, settings).items()})


def declare(table: Table, settings: InputSettings, schema: pa.Schema) -> Table:
    """The table with the columns of `declared_schema` converted. A value that does not fit refuses it, or is marked."""
    if not schema:
        return table
    kinds = _to_convert(table, settings)
    path = Path(table.folder, "declared.arrow")

    def failures() -> Iterator[tuple[int, Failure]]:
        with pa.ipc.new_file(str(path), schema) as file:
            for origin in table.origins():
                columns = [_Column(table, origin, field, kinds[field.name], settings) for field in schema]
                for partition in table.partitions_of(origin, schema.names):
                    arrays, faults = zip(*(column.convert(partition) for column in columns), strict=True)
                    file.write_batch(pa.record_batch(list(arrays), schema=schema))
                    for row, broken in heapq.merge(*faults, key=lambda fault: fault[0]):
                        if not settings.mark_invalid:
                            raise InputRefused(broken.refusal(table.place(row, origin)))
                        yield row, broken.failure(table.place(row, origin))

    return replace(table.marked(failures()), declared=str(path))


def _to_convert(table: Table, settings: InputSettings) -> dict[str, str]:
    """The declared type of each column that does not have it yet."""
    schema, kinds = table.schema, {}
    for declared, kind in settings.schema.items():
        if (name := match_column(declared, schema.names)) is None:
            cause = f"input_schema declares {declared}, but the columns are {excerpt(', '.join(schema.names), 500)}"
            hint = did_you_mean(declared, schema.names) or " Correct input_schema."
            raise InputRefused(f"{next(table.origins()).name}: {cause}.{hint}")
        actual = schema.field(name).type
        _, is_of_kind = _TYPES[kind]
        if not is_of_kind(actual.value_type if pa.types.is_dictionary(actual) else actual):
            kinds[name] = kind
    return kinds


def _arrow_type(table: Table, name: str, kind: str) -> pa.DataType:
    if kind == "datetime" and _starts_with_a_time_zone(table, name):
        return pa.timestamp("us", "UTC")
    arrow_type, _ = _TYPES[kind]
    return arrow_type


def _starts_with_a_time_zone(table: Table, name: str) -> bool:
    for partition in table.partitions([name]):
        for value in partition.values(name):
            moment = next(iter(dates.readings(value).values()), None) if isinstance(value, str) else value
            if isinstance(moment, dt.datetime):
                return moment.tzinfo is not None
    return False


class _Column:
    """One declared column in one file."""

    def __init__(self, table: Table, origin: Origin, field: pa.Field, kind: str, settings: InputSettings) -> None:
        self._table = table
        self._origin = origin
        self._field = field
        self._kind = kind
        self._is_number = kind in ("int", "float")
        self._readings: Callable[[str], Mapping[str, Any]] = numbers.readings if self._is_number else dates.readings
        self._option = "decimal_mark" if self._is_number else "date_order"
        self._chosen: str | None = getattr(settings.options, self._option)
        self._from_text = lru_cache(2**14)(self._parse)

    def convert(self, partition: Partition) -> tuple[pa.Array, list[tuple[int, Broken]]]:
        """The converted cells, and the rows whose values do not fit."""
        if (plain := self._cast_if_plain(partition.cells.get(self._field.name))) is not None:
            return plain, []
        values, faults = partition.values(self._field.name), []
        for index, value in enumerate(values):
            try:
                if self._kind == "json":
                    is_missing = type(value) is str and value.strip().lower() in _MISSING
                    values[index] = None if is_missing else json_value(value)
                elif type(value) is str and self._kind != "str":
                    values[index] = self._from_text(value)
                elif value is not None:
                    values[index] = self._checked(value)
            except ValueError as error:
                values[index] = None
                faults.append((partition.start + index, self._broken(value, error)))
        return to_arrow(values, self._field.type), faults

    def _cast_if_plain(self, cells: pa.ChunkedArray | None) -> pa.Array | None:
        """Arrow's own conversion, which is much faster, where every cell has a spelling with just one meaning."""
        if cells is None or cells.type != pa.string() or self._kind not in _PLAIN or self._chosen == ",":
            return None
        if not pc.all(pc.match_substring_regex(cells, f"^(?:{_PLAIN[self._kind]})?$")).as_py():
            return None
        may_be_grouped = pc.any(pc.match_substring_regex(cells, r"^-?[1-9]\d?\d?\.\d{3}$")).as_py()
        if may_be_grouped and (self._chosen or self._convention("1.234")) != ".":
            return None
        try:
            return pc.if_else(pc.equal(cells, ""), None, cells).cast(self._field.type).combine_chunks()
        except pa.ArrowInvalid:
            return None

    def _broken(self, value: Any, error: ValueError) -> Broken:
        shown = excerpt(value if isinstance(value, str) else jsontext.dumps(value).decode(), 60)
        remedy = "Correct the value, or input_schema."
        if isinstance(error, _Ambiguous):
            choices = '"." or ","' if self._is_number else "dmy, mdy or ymd"
            remedy = f"Set input_options.{self._option} to {choices}."
        return Broken(f"{self._field.name} is declared {self._kind}, but {shown} {error}", remedy)

    def _parse(self, text: str) -> Any:
        bare = text.strip().lower()
        if bare in _MISSING and not (bare == "nan" and self._kind == "float"):
            return None
        if self._kind == "bool":
            return numbers.to_bool(text)
        readings = self._readings(text)
        if not readings:
            raise ValueError("is not a number" if self._is_number else "is not a date in a form that Rowmill reads")
        if self._chosen:
            if self._chosen not in readings:
                raise ValueError(f"does not fit input_options.{self._option}")
            return self._checked(readings[self._chosen])
        meanings = list(dict.fromkeys(map(str, readings.values())))
        if len(meanings) == 1:
            return self._checked(next(iter(readings.values())))
        if (convention := self._convention(bare)) not in readings:
            shown = (meaning.removesuffix(" 00:00:00") for meaning in meanings)
            raise _Ambiguous(f"is ambiguous: it could be {' or '.join(shown)}")
        return self._checked(readings[convention])

    def _convention(self, text: str) -> str:
        """How the rest of the column spells its values, else how such files always do; nothing if neither says."""
        if len(self._possible) == 1:
            return next(iter(self._possible))
        if not self._possible:
            return ""
        if not self._is_number:
            # Nobody writes the month first with dots.
            return "dmy" if re.match(r"\d\d?\. ?\d\d?\. ?\d{4}", text) else ""
        # Where commas separate cells or values, programs write a decimal point.
        expects_a_point = self._origin.delimiter in (",", None)
        return "." if expects_a_point and (self._kind == "int" or "," not in text) else ""

    @cached_property
    def _possible(self) -> set[str]:
        """The conventions that fit every readable value of the column."""
        possible = {".", ","} if self._is_number else set(dates.ORDERS)
        for partition in self._table.partitions_of(self._origin, [self._field.name]):
            for text in {value for value in partition.values(self._field.name) if type(value) is str}:
                if readings := self._readings(text):
                    possible &= readings.keys()
        return possible

    def _checked(self, value: Any) -> Any:
        """The value as the declared type holds it. Raises ValueError with the end of a sentence about the value."""
        kind = self._kind
        if kind == "str" and isinstance(value, str):
            if not is_decoded(value):
                raise ValueError("has a lone surrogate")
            return value
        if kind == "bool":
            return numbers.to_bool(value)
        if self._is_number and type(value) in (int, float, Decimal):
            if kind == "float":
                return numbers.to_float(value)
            is_nan = value != value
            return None if is_nan else numbers.to_int(value)
        if kind in ("date", "datetime") and isinstance(value, dt.date):
            moment = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
            if kind == "date" and moment.time() != dt.time():
                raise ValueError("has a time of day")
            if kind == "datetime" and bool(moment.tzinfo) != bool(self._field.type.tz):
                raise ValueError(f"has {'a' if moment.tzinfo else 'no'} time zone, unlike the column's first value")
            return moment.date() if kind == "date" else moment
        raise ValueError(f"is of type {type(value).__name__}")
