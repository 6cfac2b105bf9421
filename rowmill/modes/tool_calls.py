"""A reply's tool calls as typed values."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data import JSON
from rowmill.errors import RowError
from rowmill.modes.structured import Structure, json_in


class ToolCalls:
    """`arguments` is a struct with the parameters of all the tools, or JSON where no one struct can hold them."""

    def __init__(self, tools: Sequence[dict[str, Any]]) -> None:
        schemas = {tool["name"]: tool.get("parameters") or {"type": "object"} for tool in tools}
        self._structures = {name: Structure(schema, f"tools: {name}") for name, schema in schemas.items()}
        types = [self._structures[name].type for name, schema in schemas.items() if _takes_arguments(schema)]
        self._arguments = _struct_for_all(types) or JSON
        self.type = pa.list_(pa.struct({"id": pa.string(), "name": pa.string(), "arguments": self._arguments}))

    def read(self, calls: list[Any]) -> list[dict[str, Any]]:
        """Raises RowError for a call that no tool takes."""
        return [{"id": id, "name": name, "arguments": self._parse(name, text)} for id, name, text in calls]

    def _parse(self, name: str, text: str) -> Any:
        if name not in self._structures:
            raise RowError("invalid output", f"the model called {name[:100]}, which is not one of the tools")
        text = text.strip() or "{}"
        try:
            arguments = self._structures[name].parse(text)
        except RowError as error:
            raise RowError(error.failure.kind, f"in its call to {name}, {error.failure.detail}") from error
        if self._arguments == JSON:
            return jsontext.dumps(json_in(text, is_cut_off=False)).decode()
        return arguments if isinstance(arguments, dict) else {}


def as_openai_call(call: dict[str, Any]) -> dict[str, Any]:
    """A null cannot be told from a parameter that was not given, or is another tool's, so it is left out."""
    arguments = {name: value for name, value in call["arguments"].items() if value is not None}
    function = {"name": call["name"], "arguments": jsontext.dumps(arguments).decode()}
    return {"id": call["id"], "type": "function", "function": function}


def _takes_arguments(schema: dict[str, Any]) -> bool:
    keywords = schema.keys() - {"type", "required", "title", "description"}
    return any(schema[keyword] for keyword in keywords)


def _struct_for_all(types: list[pa.DataType]) -> pa.DataType | None:
    if not types or not all(map(pa.types.is_struct, types)):
        return None
    fields: dict[str, pa.DataType] = {}
    for field in (field for one in types for field in one):
        if fields.setdefault(field.name, field.type) != field.type:
            return None
    return pa.struct(fields)
