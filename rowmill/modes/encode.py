"""A label or a vector for each text."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from rowmill.data import Partition
from rowmill.errors import RowError
from rowmill.job import Job
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest
from rowmill.modes.prompt import Prompt, encode
from rowmill.types import Model

_FLOATS = pa.list_(pa.float32())


class _Encode(Mode):
    witness = b'{"text":"OK"}'

    def __init__(self, job: Job, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(job, model, schema, scratch)
        self._prompt = Prompt(job, schema)
        self.columns = list(self._prompt.columns)
        self.settings = {"truncate": True} if job.truncate else {}

    def render_plain(self, batch: Partition) -> PlainRequests:
        positions, texts = self._prompt.render_plain(batch)
        return PlainRequests(positions, map(_body_and_rank, texts))

    def draft(self, row: dict[str, Any]) -> RenderedRequest | None:
        text = self._prompt.render(row)
        if text is None:
            return None
        if not isinstance(text, str):
            raise RowError("invalid input", f"mode {self.job.mode} takes text, not a list")
        body, rank = _body_and_rank(text)
        return RenderedRequest(body, rank=rank)


def _body_and_rank(text: str) -> tuple[bytes, int]:
    # Longest first: neighbours need little padding, and a batch that is too large for the device shows at the start.
    return encode({"text": text}), -len(text)


class Classify(_Encode):
    def __init__(self, job: Job, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(job, model, schema, scratch)
        name = job.output_column
        self.fields = [
            pa.field(name, pa.string()),
            pa.field(f"{name}_logits", _FLOATS),
            pa.field(f"{name}_probabilities", _FLOATS),
        ]

    def read(self, payload: bytes) -> tuple[Any, ...]:
        answer = orjson.loads(payload)
        return answer["label"], answer["logits"], answer["probabilities"]


class Embed(_Encode):
    def __init__(self, job: Job, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(job, model, schema, scratch)
        self.fields = [pa.field(job.output_column, _FLOATS)]

    def read(self, payload: bytes) -> tuple[Any, ...]:
        return (np.frombuffer(payload, "<f4"),)
