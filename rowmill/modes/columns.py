"""The columns that a model step adds to its table."""

import pyarrow as pa

from rowmill.errors import InputRefused
from rowmill.modes.base import Mode

DETAILS = pa.schema(
    {"error": pa.string(), "finish_reason": pa.string(), "prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
)


def added_columns(mode: Mode) -> pa.Schema:
    details = (field.with_name(f"{mode.settings.output_column}_{field.name}") for field in DETAILS)
    return pa.schema([*mode.fields, *details])


def output_schema(mode: Mode) -> pa.Schema:
    """Raises InputRefused where an added column would hide one of the input's."""
    added = added_columns(mode)
    # Spreadsheets and SQL engines do not tell `Output` from `output`.
    taken = {name.lower() for name in added.names}
    if hidden := [name for name in mode.schema.names if name.lower() in taken]:
        raise InputRefused(
            f"{mode.settings.input.name}: it already has a column {hidden[0]}, which Rowmill would add. "
            "Set output_column to another name."
        )
    return pa.schema([*mode.schema, *added])
