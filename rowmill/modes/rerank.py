"""A score for how well each text answers its query."""

from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rowmill.data import Table, match_column
from rowmill.errors import BadJob
from rowmill.job.settings import ModeSettings
from rowmill.modes.base import Mode, RenderedRequest
from rowmill.modes.placeholders import corrections, instead, placeholder, plain_texts, remedy_for_no_column
from rowmill.modes.prompt import (
    create_prompter,
    create_query_prompter,
    describe_prompt,
    encode,
    prompt_columns,
    render_text,
)
from rowmill.modes.template import Template
from rowmill.types import Model


class Rerank(Mode):
    has_prompts = True
    health_check = b'{"query":"OK","text":"OK"}'

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self._prompters = create_query_prompter(settings, schema), create_prompter(settings, schema)
        self.observed.key_logs.extend(log for prompter in self._prompters for log in prompter.key_logs())
        self.columns = list(dict.fromkeys(name for prompter in self._prompters for name in prompter.columns))
        if not self.columns:
            templates = [side for side in (settings.query, settings.prompt) if isinstance(side, str)]
            remedy = remedy_for_no_column(templates, schema.names)
            raise BadJob(f"query and prompt use no column, so every row would ask the same. {remedy}")
        sides = zip(("query", "prompt"), (settings.query, settings.prompt), self._prompters, strict=True)
        for field, text, prompter in sides:
            if isinstance(text, str) and not prompter.columns:
                _refuse_column_taken_for_text(field, text, schema)
        self.key_settings = {"truncate": True} if settings.requests.truncate else {}
        self.fields = [pa.field(settings.output_column, pa.float64())]

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return Template(settings.query or "", "query").names + prompt_columns(settings)

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return not callable(settings.prompt)

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        query, text = (render_text(prompter, row, "rerank") for prompter in self._prompters)
        if query is None or text is None:
            return None
        # Longest first, as for embeddings.
        return RenderedRequest(encode({"query": query, "text": text}), rank=-len(query) - len(text))

    def review(self, table: Table) -> list[str]:
        return [warning for prompter in self._prompters for warning in prompter.review(table)]

    def refuse_unknown_keys(self) -> None:
        for prompter in self._prompters:
            prompter.refuse_unknown_keys(self.schema)

    def read(self, payload: bytes) -> tuple[Any, ...]:
        return (orjson.loads(payload),)

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        return describe_prompt(body)


def _refuse_column_taken_for_text(field: str, text: str, schema: pa.Schema) -> None:
    """Either side may be fixed, so `question` or `{question}` would be scored as it stands."""
    if column := match_column(text, schema.names):
        raise BadJob(
            f"{field}: it names the column {column}, but as plain text, which is the same for every row. "
            f'Write {placeholder(column)} for the column, or {{{{ "{column}" }}}} for the word.'
        )
    if corrected := corrections(plain_texts(text), schema.names):
        raise BadJob(f"{field}: it uses no column, so it is the same for every row. Write {instead(corrected)}.")
