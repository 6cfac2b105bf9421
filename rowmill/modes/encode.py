"""A label or a vector for each text or image."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from rowmill.data import Partition, Table
from rowmill.job.settings import ModeSettings
from rowmill.media.images import ImageResolver
from rowmill.media.resolver import File, attachments_of
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest, openai_usage
from rowmill.modes.media_column import MediaColumn, describe_file
from rowmill.modes.messages import with_images
from rowmill.modes.prompt import create_prompter, describe_prompt, encode, prompt_columns, render_text
from rowmill.types import Model

_FLOATS = pa.list_(pa.float32())


class _Encode(Mode):
    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self.key_settings = {"truncate": True} if settings.requests.truncate else {}
        self._images = None
        if settings.image_column:
            self._images = MediaColumn(settings.image_column, ImageResolver, settings, schema, scratch)
            self.columns = [self._images.name]
        else:
            self._prompter = create_prompter(settings, schema)
            self.observed.key_logs.extend(self._prompter.key_logs())
            self.columns = list(self._prompter.columns)
            self.has_prompts, self.health_check = True, b'{"text":"OK"}'

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return [settings.image_column] if settings.image_column else prompt_columns(settings)

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return not callable(settings.prompt)

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        if self._images:
            return [("image", describe_file(orjson.loads(body)["messages"][0]["content"][0]["digest"]))]
        return describe_prompt(body)

    def render_plain(self, partition: Partition) -> PlainRequests:
        if self._images:
            return PlainRequests()
        positions, texts = self._prompter.render_plain(partition)
        return PlainRequests(positions, map(_body_and_rank, texts))

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:
        if self._images:
            self._images.read_ahead(rows)

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        if self._images:
            file = self._images.only_file(row)
            return _image_request(file) if file else None
        if (text := render_text(self._prompter, row, self.settings.requests.mode)) is None:
            return None
        body, rank = _body_and_rank(text)
        return RenderedRequest(body, rank=rank)

    def review(self, table: Table) -> list[str]:
        return [] if self._images else self._prompter.review(table)

    def refuse_unknown_keys(self) -> None:
        if not self._images:
            self._prompter.refuse_unknown_keys(self.schema)


def _image_request(file: File) -> RenderedRequest:
    body = with_images({"messages": [{"role": "user"}]}, [file.digest])
    return RenderedRequest(encode(body), attachments=attachments_of([file]))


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
