"""A label or a vector for each text."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from rowmill.data import Partition, Table
from rowmill.errors import RowError
from rowmill.job.settings import ModeSettings
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest, openai_usage
from rowmill.modes.prompt import create_prompter, describe_prompt, encode, is_blank, prompt_columns
from rowmill.types import INVALID_INPUT, Model

_FLOATS = pa.list_(pa.float32())


class _Encode(Mode):
    has_prompts = True
    health_check = b'{"text":"OK"}'

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self._prompter = create_prompter(settings, schema)
        self.columns = list(self._prompter.columns)
        self.key_settings = {"truncate": True} if settings.requests.truncate else {}

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return prompt_columns(settings)

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return not callable(settings.prompt)

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        return describe_prompt(body)

    def render_plain(self, partition: Partition) -> PlainRequests:
        positions, texts = self._prompter.render_plain(partition)
        return PlainRequests(positions, map(_body_and_rank, texts))

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        text = self._prompter.render(row)
        if is_blank(text):
            return None
        if not isinstance(text, str):
            raise RowError(INVALID_INPUT, f"mode {self.settings.requests.mode} takes text, not a list")
        body, rank = _body_and_rank(text)
        return RenderedRequest(body, rank=rank)

    def review(self, table: Table) -> list[str]:
        return self._prompter.review(table)

    def refuse_unknown_keys(self) -> None:
        self._prompter.refuse_unknown_keys(self.schema)


def _body_and_rank(text: str) -> tuple[bytes, int]:
    # Longest first: neighbours need little padding, and a batch that is too large for the device shows at the start.
    return encode({"text": text}), -len(text)


class Classify(_Encode):
    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self._set_fields(pa.string(), {"logits": _FLOATS, "probabilities": _FLOATS})

    @classmethod
    def more_fields(cls, settings: ModeSettings) -> list[str]:
        return ["logits", "probabilities"]

    def read(self, payload: bytes) -> tuple[Any, ...]:
        answer = orjson.loads(payload)
        return answer["label"], answer["logits"], answer["probabilities"]


class Embed(_Encode):
    length_file = "sentence_bert_config.json"

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self.fields = [pa.field(settings.output_column, _FLOATS)]

    def read(self, payload: bytes) -> tuple[Any, ...]:
        return (np.frombuffer(payload, "<f4"),)

    @classmethod
    def _logged_output(cls, payload: bytes) -> Any:
        return np.frombuffer(payload, "<f4").tolist()

    def openai_response(self, answer: dict[str, Any]) -> Any:
        data = [{"object": "embedding", "index": 0, "embedding": answer["output"]}]
        return {"object": "list", "model": self.settings.model, "data": data, "usage": openai_usage(answer)}
