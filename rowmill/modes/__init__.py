"""The kinds of job. A new one is a file here and a line in the table."""

from pathlib import Path

import pyarrow as pa

from rowmill._util.imports import load
from rowmill.job import Job
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest
from rowmill.types import Model

__all__ = ["Mode", "PlainRequests", "RenderedRequest", "create_mode"]

_MODES = {
    "generate": "rowmill.modes.generate:Generate",
    "classify": "rowmill.modes.encode:Classify",
    "embed": "rowmill.modes.encode:Embed",
    "predict": "rowmill.modes.predict:Predict",
    "raw": "rowmill.modes.raw:Raw",
}


def create_mode(job: Job, model: Model, schema: pa.Schema, scratch: Path) -> Mode:
    return load(_MODES[job.mode])(job, model, schema, scratch)
