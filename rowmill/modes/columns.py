"""The columns that a model step adds to its table."""

from collections.abc import Iterable

import pyarrow as pa

from rowmill.errors import InputRefused
from rowmill.modes.base import Mode

DETAILS = pa.schema(
    {"error": pa.string(), "finish_reason": pa.string(), "prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
)


def added_columns(mode: Mode) -> pa.Schema:
    details = (field.with_name(f"{mode.settings.output_column}_{field.name}") for field in DETAILS)
    return pa.schema([*mode.fields, *details])


def refuse_hiding(schema: pa.Schema, added: Iterable[str], input_name: str, remedy: str) -> None:
    """Raises InputRefused where an added column would hide one of the table's."""
    # Spreadsheets and SQL engines do not tell `Output` from `output`.
    taken = {name.lower() for name in added}
    if hidden := [name for name in schema.names if name.lower() in taken]:
        raise InputRefused(f"{input_name}: it already has a column {hidden[0]}, which Rowmill would add. {remedy}")
