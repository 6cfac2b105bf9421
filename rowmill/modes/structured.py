"""`output_schema`: the Arrow type that a JSON Schema implies, and answers parsed into it."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jsonschema_rs
import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data import JSON
from rowmill.errors import BadJob, RowError
from rowmill.modes.reasoning import split_reasoning


class _Shape(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any]


def _integer(value: Any) -> int:
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{value} does not fit a 64-bit integer")
    return int(value)


def _text(value: str) -> str:
    return value.encode(errors="replace").decode()


_ANY = _Shape(JSON, lambda value: jsontext.dumps(value).decode())
_SCALARS = {
    "string": _Shape(pa.string(), _text),
    "integer": _Shape(pa.int64(), _integer),
    "number": _Shape(pa.float64(), float),
    "boolean": _Shape(pa.bool_(), bool),
}
_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

_FENCE = re.compile(r"^[ \t]*```[\w-]*", re.MULTILINE)
_CUT_OFF = "the answer ends before its JSON does. If it reached sampling.max_tokens, raise that"
# What is left to read where a cut falls inside a literal, a number or an escape.
_HALF_A_TOKEN = re.compile(r"|t(ru?)?|f(a(ls?)?)?|n(ul?)?|-|\.|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}")


def json_in(text: str, is_cut_off: bool) -> Any:
    """A server that does not enforce the schema may put the JSON after reasoning, or in a Markdown fence."""
    try:
        return jsontext.loads(text.encode())
    except ValueError:
        pass
    _, answer = split_reasoning(text, expects_json=True)
    if answer is None:
        raise ValueError(_CUT_OFF)
    text = _unfenced(answer, is_cut_off).strip()
    try:
        return jsontext.loads(text)
    except json.JSONDecodeError as error:
        if text and (error.msg.startswith("Unterminated string") or _HALF_A_TOKEN.fullmatch(text[error.pos :])):
            raise ValueError(_CUT_OFF) from None
        raise


def _unfenced(text: str, is_cut_off: bool) -> str:
    """What is in the text's only fence. Of several, none is known to be the answer."""
    opening = _FENCE.search(text)
    if opening is None:
        return text
    inside = text[opening.end() :]
    match _FENCE.split(inside):
        case [unclosed]:
            return unclosed.rstrip().removesuffix("```")
        case [_, after] if is_cut_off and after.strip():
            raise ValueError("the text reached sampling.max_tokens after its JSON, which may be a draft. Raise that")
        case [fenced, _]:
            return fenced
    raise ValueError("the answer has several code blocks")


class Structure:
    """Where the schema leaves the type open (a union, recursion, free keys), that part is kept as JSON."""

    def __init__(self, schema: dict[str, Any], field: str = "output_schema") -> None:
        """`field` is where the job has it, for messages."""
        try:
            self._validator = jsonschema_rs.validator_for(schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = str(error).splitlines()[0]
            raise BadJob(f"{field}: {cause}. Give a valid JSON Schema that holds all it refers to.") from error
        self._root = schema
        self.type, self._convert = self._shape(schema, ())

    def parse(self, text: str, *, is_cut_off: bool = False) -> Any:
        try:
            value = json_in(text, is_cut_off)
            self._validator.validate(value)
            return None if value is None else self._convert(value)
        except (ValueError, OverflowError, RecursionError) as error:
            cause = getattr(error, "message", None) or str(error)
            raise RowError("invalid output", f"{cause[:200]}. The answer was: {text}") from error

    def _shape(self, schema: Any, within: tuple[str, ...]) -> _Shape:
        if not isinstance(schema, dict):
            return _ANY
        if reference := schema.get("$ref"):
            if reference in within or "properties" in schema:
                return _ANY
            return self._shape(self._resolve(reference), (*within, reference))
        if options := [option for word in ("anyOf", "oneOf", "allOf") for option in schema.get(word, ())]:
            options = [option for option in options if option != {"type": "null"}]
            return self._shape(options[0], within) if len(options) == 1 and "properties" not in schema else _ANY
        match sorted(_kinds(schema) - {"null"}):
            case ["object"] if schema.get("properties") and not _has_free_keys(schema):
                return _struct({name: self._shape(inner, within) for name, inner in schema["properties"].items()})
            case ["array"] if "prefixItems" not in schema:
                item = self._shape(schema.get("items"), within)
                return _Shape(pa.list_(item.type), lambda items: [_apply(item, value) for value in items])
            case ["integer", "number"]:
                return _SCALARS["number"]
            case [kind] if kind in _SCALARS:
                return _SCALARS[kind]
        return _ANY

    def _resolve(self, reference: str) -> Any:
        target: Any = self._root if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def _kinds(schema: dict[str, Any]) -> set[str]:
    if "type" in schema:
        return {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return {_KINDS.get(type(value), "other") for value in values} or ({"object"} if "properties" in schema else set())


def _has_free_keys(schema: dict[str, Any]) -> bool:
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema


def _struct(shapes: dict[str, _Shape]) -> _Shape:
    type = pa.struct({name: shape.type for name, shape in shapes.items()})
    return _Shape(type, lambda value: {name: _apply(shape, value.get(name)) for name, shape in shapes.items()})


def _apply(shape: _Shape, value: Any) -> Any:
    return None if value is None else shape.convert(value)
