"""A Prefect task around each stage and each chunk. They take and return small references, never rows."""

from rowmill.tasks.chunks import infer
from rowmill.tasks.stages import (
    assemble,
    calibrate,
    check_input,
    check_output,
    ingest,
    merge,
    plan,
    publish,
    sample,
    transform,
)

__all__ = [
    "assemble",
    "calibrate",
    "check_input",
    "check_output",
    "infer",
    "ingest",
    "merge",
    "plan",
    "publish",
    "sample",
    "transform",
]
