"""The columns that a run adds to its input."""

import pyarrow as pa

from rowmill._util.secrets import redact
from rowmill.errors import InputRefused
from rowmill.job import Job
from rowmill.modes import Mode

DETAILS = pa.schema(
    {"error": pa.string(), "finish_reason": pa.string(), "prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
)


def added_columns(job: Job, mode: Mode) -> pa.Schema:
    return pa.schema([*mode.fields, *(field.with_name(f"{job.output_column}_{field.name}") for field in DETAILS)])


def output_schema(job: Job, mode: Mode) -> pa.Schema:
    """Raises InputRefused where an added column would hide one of the input's."""
    added = added_columns(job, mode)
    # Spreadsheets and SQL engines do not tell `Output` from `output`.
    taken = {name.lower() for name in added.names}
    for name in (name for name in mode.schema.names if name.lower() in taken):
        raise InputRefused(
            f"{redact(job.input)}: it already has a column {name}, which Rowmill would add. "
            "Set output_column to another name."
        )
    return pa.schema([*mode.schema, *added])
