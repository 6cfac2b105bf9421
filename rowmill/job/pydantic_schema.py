"""A pydantic class as `output_schema`. The schema is part of the key, so renaming a class must not change it."""

from typing import Any

from pydantic import BaseModel, PydanticUserError

_HOLDS_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_HOLDS_VALUES = ("const", "default", "enum", "examples")
# A title is a class's or a field's name, and a discriminator lists classes. Neither constrains an answer.
_LEFT_OUT = ("title", "discriminator", "$defs")


def json_schema_of(model: type) -> dict[str, Any]:
    """Raises ValueError."""
    if not issubclass(model, BaseModel):
        raise ValueError(f"{model.__name__} is not a pydantic class. Give a subclass of BaseModel, or a JSON Schema.")
    try:
        schema = model.model_json_schema()
    except PydanticUserError as error:
        raise ValueError(f"{model.__name__} has no JSON Schema: {error.message.splitlines()[0]}") from None
    definitions = _Definitions(schema.get("$defs", {}))
    nameless = definitions.without_names(schema)
    if "$ref" in nameless:
        # The class holds itself. Servers, and the typing of the output, want a type at the top.
        nameless = definitions.recursive[nameless["$ref"].rpartition("/")[2]]
    return nameless | {"$defs": definitions.recursive} if definitions.recursive else nameless


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A class's schema, for answers that the class takes as they come back.

    Keys that the class would ignore are paid for and dropped. A field that the model leaves out comes back as None, so
    only one whose default is None may be left out.
    """
    required = [name for name, field in schema["properties"].items() if field.get("default", ...) is not None]
    return {"additionalProperties": False} | schema | ({"required": required} if required else {})


class _Definitions:
    """Writes each class out where it is used. One that holds itself cannot be, and gets a number for its name."""

    def __init__(self, by_class: dict[str, Any]) -> None:
        self._by_class = by_class
        self._numbered: dict[str, str] = {}
        self._open: list[str] = []
        self.recursive: dict[str, Any] = {}

    def without_names(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.without_names(inner) for inner in schema]
        if not isinstance(schema, dict):
            return schema
        if "properties" in schema:
            schema = _closed(schema)
        nameless = self._resolve(schema["$ref"].rpartition("/")[2]) if "$ref" in schema else {}
        # `type` first, as people write a schema, so that a job file's can have the same key.
        for keyword in sorted(schema.keys() - {"$ref", *_LEFT_OUT}, key=lambda keyword: (keyword != "type", keyword)):
            value = schema[keyword]
            if keyword in _HOLDS_SCHEMAS_BY_NAME:
                nameless[keyword] = {name: self.without_names(inner) for name, inner in value.items()}
            else:
                nameless[keyword] = value if keyword in _HOLDS_VALUES else self.without_names(value)
        return nameless

    def _resolve(self, name: str) -> dict[str, Any]:
        if name in self._open:
            self._numbered.setdefault(name, f"type{len(self._numbered) + 1}")
        if name not in self._numbered:
            self._open.append(name)
            schema = self.without_names(self._by_class[name])
            self._open.pop()
            if name not in self._numbered:
                return schema
            self.recursive[self._numbered[name]] = schema
        return {"$ref": f"#/$defs/{self._numbered[name]}"}
