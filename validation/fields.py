"""What a check's column name stands for: a column, a field as in `output.label`, or a list's items as in `output[]`."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.data import match_column
from rowmill.errors import did_you_mean
from rowmill.validation.column_types import in_words, is_json, is_list

_EACH = "[]"
_LISTED_NAMES = 30
_SURROGATE = re.compile("[\ud800-\udfff]")


class CannotRun(Exception):
    """The check does not fit the table. The message names the cause and the remedy."""


class NoSuchField(CannotRun):
    pass


@dataclass(frozen=True)
class Values:
    cells: pa.Array | list[Any]
    """A list once the path has entered JSON."""
    rows: np.ndarray[Any, Any]
    """For each cell, its row's position in the piece."""
    present: bool = True
    """False when no JSON object had the field, not even as null."""


@dataclass(frozen=True)
class Field:
    column: str
    steps: tuple[str, ...]
    type: pa.DataType

    @classmethod
    def find(cls, name: str, schema: pa.Schema) -> "Field":
        """A name that has a dot of its own wins over a field. Raises NoSuchField."""
        column, rest = _split(name, schema.names, "column")
        field = cls(column, (), _decoded(schema.field(column).type))
        while rest:
            field, rest = field._step(rest)
        return field

    def __str__(self) -> str:
        return self.column + "".join(step if step == _EACH else f".{step}" for step in self.steps)

    @property
    def list_path(self) -> tuple[str, ...]:
        """The path to the innermost list whose items it means; empty when it has one value a row."""
        steps = self.steps
        while steps and steps[-1] != _EACH:
            steps = steps[:-1]
        return (self.column, *steps) if steps else ()

    def read(self, table: pa.Table) -> Values:
        cells = _opened(table.column(self.column).chunk(0))
        values = Values(cells, np.arange(len(cells)))
        for step in self.steps:
            values = _json_step(values, step) if isinstance(values.cells, list) else _arrow_step(values, step)
        return values

    def _step(self, rest: str) -> tuple["Field", str]:
        kind = self.type
        if rest.startswith(_EACH) and not (is_list(kind) or is_json(kind)):
            return self, rest.removeprefix(_EACH)
        if is_list(kind):
            return self._then(_EACH, kind.value_type), rest.removeprefix(_EACH)
        if rest.startswith(_EACH):
            return self._then(_EACH, kind), rest.removeprefix(_EACH)
        if is_json(kind):
            key = re.split(r"\.|\[\]", rest[1:])[0]
            return self._then(key, kind), rest[1 + len(key) :]
        if not pa.types.is_struct(kind):
            raise NoSuchField(f"{self} is {in_words(kind)}, so it has no field {rest[1:]}. Name {self} itself.")
        key, rest = _split(rest[1:], kind.names, "field", f"{self}.")
        return self._then(key, kind.field(key).type), rest

    def _then(self, step: str, kind: pa.DataType) -> "Field":
        return Field(self.column, (*self.steps, step), _decoded(kind))


def _split(path: str, names: list[str], noun: str, prefix: str = "") -> tuple[str, str]:
    """The longest start of the path that is one of the names, and the rest."""
    ends = [len(path), *reversed([mark.start() for mark in re.finditer(r"\.|\[\]", path)])]
    for end in ends:
        if (name := match_column(path[:end], names)) is not None:
            return name, path[end:]
    missing = path.removesuffix(_EACH)
    listed = ", ".join(names[:_LISTED_NAMES]) + (", ..." if len(names) > _LISTED_NAMES else "")
    hint = did_you_mean(missing, names) or did_you_mean(path[: ends[-1]], names) or " Name one of them."
    raise NoSuchField(f"there is no {noun} {prefix}{missing}: the {noun}s are {listed}.{hint}")


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _opened(cells: pa.Array) -> pa.Array | list[Any]:
    if pa.types.is_dictionary(cells.type):
        return cells.dictionary_decode()
    if is_json(cells.type):
        return [None if text is None else json.loads(text) for text in cells.storage.to_pylist()]
    return cells


def _arrow_step(values: Values, step: str) -> Values:
    cells: pa.Array = values.cells
    if step != _EACH:
        return Values(_opened(pc.struct_field(cells, [cells.type.get_field_index(step)])), values.rows)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    return Values(_opened(cells.flatten()), np.repeat(values.rows, lengths))


def _json_step(values: Values, step: str) -> Values:
    if step != _EACH:
        present = any(isinstance(cell, dict) and step in cell for cell in values.cells)
        return Values(
            [cell.get(step) if isinstance(cell, dict) else None for cell in values.cells], values.rows, present
        )
    lists = [cell if isinstance(cell, list) else [] if cell is None else [cell] for cell in values.cells]
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return Values([item for items in lists for item in items], np.repeat(values.rows, lengths), values.present)


def encodable(cell: Any) -> Any:
    """JSON can hold half of a surrogate pair, and pandas' text cannot."""
    return _SURROGATE.sub("\ufffd", cell) if isinstance(cell, str) else cell
