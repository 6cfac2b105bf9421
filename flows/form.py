"""A job as the Prefect UI's form shows it."""

from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler

from rowmill.job.job import Job


class _WithPlainBoxes:
    """The UI hides an optional field behind two tabs, `str` and `None`. With neither a null nor a default, the field is
    one empty box, and the server still takes null for it."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        self._drop_nulls(schema, handler)
        return schema

    def _drop_nulls(self, section: dict[str, Any], handler: GetJsonSchemaHandler) -> None:
        for field in handler.resolve_ref_schema(section).get("properties", {}).values():
            choices = [choice for choice in field.get("anyOf", []) if choice != {"type": "null"}]
            # A switch cannot be left empty, and a list of choices would refuse null.
            if len(choices) == 1 and choices[0].get("type") not in (None, "boolean") and "enum" not in choices[0]:
                del field["anyOf"]
                field.pop("default", None)
                field.update(choices[0])
            self._drop_nulls(field, handler)


JobForm = Annotated[Job, _WithPlainBoxes()]
