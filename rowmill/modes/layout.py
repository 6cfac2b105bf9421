"""Settles a predict job's tensors, from what it says, the model's metadata and the input's types."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rowmill.data import JSON, match_column
from rowmill.data.schema import leaves
from rowmill.engines.kserve.shapes import fitted
from rowmill.errors import BadJob, did_you_mean
from rowmill.job.settings import ModeSettings
from rowmill.job.tensors import InputTensor, OutputTensor
from rowmill.modes.datatypes import ARROW_TYPES
from rowmill.modes.prompt import find_column

_OR_UNCHECKED = "If the metadata is wrong, set tensors.use_metadata to false."
_TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


@dataclass(frozen=True)
class Input:
    name: str
    columns: list[str]
    datatype: str
    shape: list[int] | None
    """Of one row. None for that of its cells."""
    content_type: str | None


@dataclass(frozen=True)
class Output:
    name: str
    datatype: str | None
    shape: list[int]


class Layout:
    """`metadata` is the model's, with each tensor's shape as that of one row. Raises BadJob or InputRefused."""

    def __init__(self, settings: ModeSettings, metadata: dict[str, Any], schema: pa.Schema) -> None:
        self._input_name, self._tensors, self._schema = settings.input.name, settings.tensors, schema
        self._stated = {tensor["name"]: tensor for tensor in metadata.get("inputs", ())}
        self._stated_outputs = {tensor["name"]: tensor for tensor in metadata.get("outputs", ())}
        self._stated_content = metadata.get("content_type")
        self.inputs = [self._input(tensor) for tensor in settings.tensors.inputs or self._implied_inputs()]
        self.content_type = self._content_type()
        """To send with the request, where the server would not know it."""
        chosen = settings.tensors.outputs or [OutputTensor(name=name) for name in self._stated_outputs]
        self.outputs = [self._output(tensor) for tensor in chosen]
        """Empty where neither the job nor the metadata names any."""

    def _implied_inputs(self) -> list[InputTensor]:
        tensors, stated, names = self._tensors, self._stated, self._schema.names
        is_frame = (tensors.content_type or self._stated_content) == "pd"
        columns = [self._column(name, f"tensors.columns has {name}") for name in tensors.columns]
        if tensors.layout != "auto":
            by_column = tensors.layout == "columns"
        elif stated:
            by_column = is_frame or len(stated) > 1 or (not columns and bool(match_column(next(iter(stated)), names)))
        else:
            kinds = {self._is_text(column) for column in columns or names}
            by_column = is_frame or (len(kinds) > 1 and not tensors.datatype and not tensors.content_type)
        if not by_column:
            if len(stated) > 1:
                raise BadJob(f"tensors.layout: the model takes the inputs {', '.join(stated)}, not one matrix.")
            return [InputTensor(name=next(iter(stated), "input-0"), columns=columns or names)]
        if not stated:
            return [InputTensor(name=column) for column in columns or names]
        for column in columns:
            self._stated_as(match_column(column, list(stated)) or column, stated, "columns", "input")
        if columns and (left_out := [name for name in stated if not match_column(name, columns)]):
            remedy = "Add it, or list the inputs in tensors.inputs."
            raise BadJob(f"tensors.columns: the model also takes {left_out[0]}. {remedy}")
        # In the model's order, whatever the job's: a DataFrame's columns may be read by position.
        return [InputTensor(name=name) for name in stated]

    def _input(self, tensor: InputTensor) -> Input:
        name = tensor.name
        stated = self._stated_as(name, self._stated, "inputs", "input")
        remedy = "Say which columns fill it in tensors.inputs."
        columns = [self._column(column, f"the input {name} takes {column}") for column in tensor.columns]
        columns = columns or [self._column(name, f"the model takes the input {name}", remedy)]
        asked = tensor.datatype or self._tensors.datatype
        datatype = _agreed(name, asked, stated.get("datatype")) or self._datatype_of(columns)
        if datatype not in ARROW_TYPES:
            raise BadJob(f"The model's input {name} is {datatype}, which Rowmill cannot send as JSON.")
        shape = _agreed_shape(name, tensor.shape, stated.get("shape"))
        is_matrix = len(columns) > 1 and all(map(self._is_scalar, columns))
        if is_matrix and shape is not None and fitted([len(columns)], shape) is None:
            raise BadJob(
                f"The model's input {name} has the shape {shape} for each row, but {len(columns)} columns would "
                f"fill it: {', '.join(columns)}. List the model's own in tensors.columns, in its order."
            )
        is_text = datatype == "BYTES" and not self._stated and self._tensors.content_type != "np"
        return Input(name, columns, datatype, shape, tensor.content_type or ("str" if is_text else None))

    def _output(self, tensor: OutputTensor) -> Output:
        stated = self._stated_as(tensor.name, self._stated_outputs, "outputs", "output")
        datatype = _agreed(tensor.name, tensor.datatype, stated.get("datatype"))
        shape = _agreed_shape(tensor.name, tensor.shape, stated.get("shape"))
        is_known = datatype in ARROW_TYPES and (shape is not None or tensor.datatype)
        return Output(tensor.name, datatype if is_known else None, [] if shape is None or shape == [1] else shape)

    def _content_type(self) -> str | None:
        given, inputs = self._tensors.content_type, self.inputs
        if given == "str" and (len(inputs) > 1 or len(inputs[0].columns) > 1 or inputs[0].datatype != "BYTES"):
            raise BadJob("tensors.content_type: str is one text for each row. Name its column in tensors.columns.")
        if given == "np" and len(inputs) > 1:
            raise BadJob("tensors.content_type: np is one array. Use layout matrix, or a content_type for each input.")
        if given or self._stated or self._stated_content:
            return given
        if len(inputs) > 1:
            return None if self._tensors.inputs else "pd"
        return "str" if inputs[0].content_type == "str" and len(inputs[0].columns) == 1 else None

    def _stated_as(self, name: str, stated: dict[str, Any], field: str, kind: str) -> dict[str, Any]:
        if stated and name not in stated:
            hint = did_you_mean(name, stated) or f" {_OR_UNCHECKED}"
            raise BadJob(f"tensors.{field}: the model has no {kind} {name}, only {', '.join(stated)}.{hint}")
        return stated.get(name, {})

    def _column(self, name: str, use: str, remedy: str = "") -> str:
        return find_column(self._input_name, self._schema, name, use, remedy)

    def _datatype_of(self, columns: list[str]) -> str:
        kinds = [leaf for column in columns for leaf in leaves(self._schema.field(column).type)]
        if all(map(pa.types.is_boolean, kinds)):
            return "BOOL"
        if all(pa.types.is_integer(kind) or pa.types.is_boolean(kind) for kind in kinds):
            return "INT64"
        if all(kind == pa.float32() for kind in kinds):
            return "FP32"
        # A matrix is numbers, also when it comes from a CSV file, whose cells are all text.
        is_text = self._is_text(columns[0]) and (len(columns) == 1 or self._tensors.content_type == "str")
        return "BYTES" if is_text else "FP64"

    def _is_text(self, column: str) -> bool:
        return all(kind in _TEXTS or pa.types.is_temporal(kind) for kind in leaves(self._schema.field(column).type))

    def _is_scalar(self, column: str) -> bool:
        kind = self._schema.field(column).type
        return not kind.num_fields and kind != JSON


def _agreed(name: str, asked: str | None, stated: str | None) -> str | None:
    if asked and stated and asked != stated:
        raise BadJob(f"tensors: the model's {name} is {stated}, not {asked}. Remove the datatype. {_OR_UNCHECKED}")
    return asked or stated


def _agreed_shape(name: str, asked: list[int] | None, stated: list[int] | None) -> list[int] | None:
    if asked is None or stated is None:
        return stated if asked is None else asked
    if len(asked) == len(stated) and all(-1 in pair or pair[0] == pair[1] for pair in zip(asked, stated, strict=True)):
        return [max(pair) for pair in zip(asked, stated, strict=True)]
    if {*asked, *stated} <= {1}:
        return stated
    raise BadJob(
        f"tensors: one row of the model's {name} has the shape {stated}, not {asked}. Remove the shape. {_OR_UNCHECKED}"
    )
