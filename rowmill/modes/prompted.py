"""A row as the request to a language model, whatever is wanted of its answer."""

import json
import re
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill._util.humanize import count
from rowmill.data import Partition, Table
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ModeSettings
from rowmill.media.images import ImageResolver
from rowmill.media.resolver import attachments_of
from rowmill.modes.advice import prefix_advice
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest, openai_usage
from rowmill.modes.media_column import MediaColumn
from rowmill.modes.messages import has_text, looks_like_messages, read_messages, says_nothing, with_images
from rowmill.modes.placeholders import corrections, instead
from rowmill.modes.prompt import create_prompter, describe_prompt, encode, is_blank, prompt_columns
from rowmill.types import INVALID_INPUT, Model

_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_CONTINUED = "continue_final_message"


class Prompted(Mode):
    has_prompts = True

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self._continues = settings.requests.continue_final_message
        needs_chat = {
            "system": settings.system,
            "messages": settings.messages,
            "image_column": settings.image_column,
            "tools": settings.requests.tools,
            _CONTINUED: self._continues,
        }
        for name, is_set in needs_chat.items():
            if is_set and not model.chat:
                raise BadJob(
                    f"{name} needs chat messages, but {model.name or 'the server'} is sent plain text. "
                    f"Use a chat model, or remove {name}."
                )
        if self._continues and isinstance(settings.prompt, str):
            raise BadJob(
                f"{_CONTINUED}: a prompt is sent as a user's message, so there is nothing to continue. "
                f"Set messages, or input_column to a column of them, instead of prompt, or remove {_CONTINUED}."
            )
        self._prompter = create_prompter(settings, schema)
        self.observed.key_logs.extend(self._prompter.key_logs())
        self.columns = list(self._prompter.columns)
        self._images = None
        if settings.image_column:
            self._images = MediaColumn(settings.image_column, ImageResolver, settings, schema, scratch)
            self.columns = list(dict.fromkeys([*self.columns, self._images.name]))
        self._system = [{"role": "system", "content": settings.system}] if settings.system else []
        self._sampled = settings.requests.sampling.temperature != 0
        self.health_check = encode(self._body("Say OK."))
        # Most rows are plain text, whose bodies differ only in that text.
        self._before, _, self._after = self.health_check.rpartition(b'"Say OK."')
        self._shared_start = self._before + encode(self._prompter.fixed_start)[:-1]
        self._shared_bytes = len(self._shared_start)

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return prompt_columns(settings) + ([settings.image_column] if settings.image_column else [])

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return not callable(settings.prompt)

    def render_plain(self, partition: Partition) -> PlainRequests:
        if self._images:
            return PlainRequests()
        positions, texts = self._prompter.render_plain(partition)
        bodies = zip(map(self._text_body, texts), repeat(0))
        return PlainRequests(positions, bodies, sampled=self._sampled, shared_bytes=self._shared_bytes)

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:
        if self._images:
            self._images.read_ahead(rows)

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        content = self._prompter.render(row)
        if self._images:
            if files := self._images.files(row):
                body = self._body(self._prompter.render_blank() if content is None else content)
                return self._request(with_images(body, [file.digest for file in files]), attachments_of(files))
            if not self._prompter.columns:
                return None
        if type(content) is str:
            if is_blank(content):
                return None
            return RenderedRequest(self._text_body(content), sampled=self._sampled, shared_bytes=self._shared_bytes)
        if content is None:
            return None
        body = self._body(content)
        if "messages" in body and says_nothing(body["messages"][len(self._system) :]):
            return None
        return self._request(body)

    def review(self, table: Table) -> list[str]:
        warnings = self._prompter.review(table)
        if tag := _JINJA_TAG.search(self.settings.system or ""):
            warnings.append(
                f"system is not a template, so every row is sent {tag[0][:60]} as it is. Put what varies in prompt, "
                "or use messages."
            )
        elif corrected := corrections([self.settings.system or ""], self.schema.names):
            warnings.append(
                f"system is not a template, so every row is sent {' and '.join(corrected)} as plain text. To fill in "
                f"the row's value, use messages with a system turn, and write {instead(corrected)}."
            )
        name, ending_with_assistant = self.settings.input.name, self.observed.counts["ending with assistant"]
        if ending_with_assistant and not self._continues:
            warnings.append(
                f"{name}: in {count(ending_with_assistant, 'row')} the last message is the assistant's, and the "
                f"model will start a new turn after it. To have it go on with that text, set {_CONTINUED} to true."
            )
        if self._continues and table.rows and not ending_with_assistant:
            warnings.append(f"{name}: no row's last message is the assistant's, so {_CONTINUED} has no effect.")
        if remedy := self._remedy_for_messages_as_text(table):
            warnings.append(
                f"{name}: {self._prompter.whole_column} seems to hold lists of messages, but each list is sent as one "
                f"piece of text. To send them as messages, {remedy}."
            )
        return warnings

    def refuse_unknown_keys(self) -> None:
        self._prompter.refuse_unknown_keys(self.schema)

    @classmethod
    def describe_model(cls, model: Model) -> str | None:
        return None if model.chat else "without a chat template"

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        return describe_prompt(body)

    def advice(self, table: Table) -> str | None:
        if not isinstance(self.settings.prompt, str) or not table.rows:
            return None
        columns = self._prompter.columns
        rows = [[row.get(name) for name in columns] for row in next(table.partitions(columns)).records()]
        return prefix_advice(self.settings.prompt, rows)

    def _chat_completion(self, messages: list[dict[str, Any]], answer: dict[str, Any]) -> dict[str, Any]:
        reason, usage = answer["finish_reason"], openai_usage(answer)
        choices = [
            {"index": index, "message": {"role": "assistant", **message}, "finish_reason": reason}
            for index, message in enumerate(messages)
        ]
        return {"object": "chat.completion", "model": self.settings.model, "choices": choices, "usage": usage}

    def _text_body(self, text: str) -> bytes:
        return b"%b%b%b" % (self._before, encode(text), self._after)

    def _body(self, content: str | list[Any]) -> dict[str, Any]:
        if isinstance(content, str):
            if self.model.chat:
                return {"messages": [*self._system, {"role": "user", "content": content}]}
            return {"prompt": content}
        if all(type(item) is int for item in content):
            if self._system:
                raise RowError(INVALID_INPUT, "token ids cannot take a system prompt")
            return {"prompt": content}
        messages = read_messages(content)
        if not self.model.chat:
            raise RowError(INVALID_INPUT, "messages need a model with a chat template")
        if self._system and messages[0]["role"] == "system":
            raise RowError(INVALID_INPUT, "the row has a system message, and so has the job")
        return {"messages": [*self._system, *messages]}

    def _request(self, body: dict[str, Any], attachments: bytes | None = None) -> RenderedRequest:
        scope = ""
        if "messages" in body and (last := body["messages"][-1])["role"] == "assistant":
            self.observed.counts["ending with assistant"] += 1
            if self._continues:
                if last.get("tool_calls") or not has_text(last):
                    raise RowError(INVALID_INPUT, f"{_CONTINUED} needs a last message with text and no tool calls")
                # In this row's key alone: the other rows' answers do not change, and are not paid for again.
                scope = _CONTINUED
        text = encode(body)
        # Equal requests are asked once only if they sort together, and a list of one message can equal a plain text.
        shared = self._shared_bytes if text.startswith(self._shared_start) else 0
        return RenderedRequest(text, attachments=attachments, sampled=self._sampled, scope=scope, shared_bytes=shared)

    def _remedy_for_messages_as_text(self, table: Table) -> str | None:
        """Judged by the first partition."""
        if (column := self._prompter.whole_column) is None or not table.rows:
            return None
        values = next(table.partitions([column])).values(column)
        kinds = {type(value) for value in values if looks_like_messages(value)}
        steps = [f"set input_schema to {json.dumps({column: 'json'}, ensure_ascii=False)}"] if str in kinds else []
        if kinds and self.settings.prompt:
            steps.append(f"set input_column to {column} instead of prompt")
        return ", and ".join(steps)
