"""A job as the Prefect UI's form shows it."""

from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler

from rowmill.job.job import Job


class _WithPlainBoxes:
    """Changes how fields are shown, and refuses no value that a job takes."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        self._drop_nulls(schema, handler)
        self._put_text_first(schema, handler)
        return schema

    def _drop_nulls(self, section: dict[str, Any], handler: GetJsonSchemaHandler) -> None:
        """The UI hides an optional field behind two tabs, `str` and `None`. With neither a null nor a default, the
        field is one empty box, and the server still takes null for it."""
        for field in handler.resolve_ref_schema(section).get("properties", {}).values():
            choices = [choice for choice in field.get("anyOf", []) if choice != {"type": "null"}]
            # A switch cannot be left empty, and a list of choices would refuse null.
            if len(choices) == 1 and choices[0].get("type") not in (None, "boolean") and "enum" not in choices[0]:
                del field["anyOf"]
                field.pop("default", None)
                field.update(choices[0])
            self._drop_nulls(field, handler)

    def _put_text_first(self, job: dict[str, Any], handler: GetJsonSchemaHandler) -> None:
        """The UI opens a field's first tab, and draws no box at all for a mapping under a tab. These take text too."""
        fields = handler.resolve_ref_schema(job)["properties"]
        checks = handler.resolve_ref_schema(fields["checks"])["properties"]
        for field in (checks["input"], checks["output"], fields["steps"], fields["messages"], fields["tools"]):
            field.pop("type", None)
            field.pop("items", None)
            # An item without a type gets a JSON editor.
            field["anyOf"] = [{"type": "string"}, {"type": "array", "items": {}}]


JobForm = Annotated[Job, _WithPlainBoxes()]
