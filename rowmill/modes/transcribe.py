"""The words of each recording."""

from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rowmill.errors import require
from rowmill.job.settings import ModeSettings
from rowmill.media.audio import AudioResolver
from rowmill.media.resolver import attachments_of
from rowmill.modes.base import Mode, RenderedRequest
from rowmill.modes.media_column import MediaColumn, describe_file
from rowmill.types import Model


class Transcribe(Mode):
    health_check = b'{"audio":null,"bytes":0}'

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        require("Mode transcribe", "audio", "av")
        self._audio = MediaColumn(str(settings.audio_column), AudioResolver, settings, schema, scratch)
        self.columns = [self._audio.name]
        self.key_settings = {"language": language} if (language := settings.requests.language) else {}
        self.fields = [pa.field(settings.output_column, pa.string())]

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return [str(settings.audio_column)]

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return True

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:
        self._audio.read_ahead(rows)

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        if (file := self._audio.only_file(row)) is None:
            return None
        body = orjson.dumps({"audio": file.digest, "bytes": file.size})
        return RenderedRequest(body, attachments=attachments_of([file]))

    def read(self, payload: bytes) -> tuple[Any, ...]:
        return (orjson.loads(payload),)

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        fields = orjson.loads(body)
        return [("audio", f"{describe_file(fields['audio'])}, {fields['bytes']:,} bytes")]

    def openai_response(self, answer: dict[str, Any]) -> Any:
        return {"text": answer["output"]}
