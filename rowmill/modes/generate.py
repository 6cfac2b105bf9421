"""Text from a language model."""

import json
from itertools import repeat
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data import Partition, Table
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ModeSettings, RequestSettings
from rowmill.media.images import ImageResolver
from rowmill.modes.advice import prefix_advice
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest, openai_usage
from rowmill.modes.prompt import create_prompter, describe_prompt, encode, find_column, prompt_columns
from rowmill.modes.structured import Structure
from rowmill.types import INVALID_INPUT, Model, Request


class Generate(Mode):
    has_prompts = True

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        for name in ("system", "image_column"):
            if getattr(settings, name) and not model.chat:
                raise BadJob(
                    f"{name} needs chat messages, but {model.name or 'the server'} is sent plain text. "
                    f"Use a chat model, or remove {name}."
                )
        self._prompter = create_prompter(settings, schema)
        self.columns = list(self._prompter.columns)
        self._image_column = None
        if column := settings.image_column:
            self._image_column = find_column(settings.input.name, schema, column, f"image_column is {column}")
            self._images = ImageResolver(settings.images, settings.input, scratch)
            self.columns = list(dict.fromkeys([*self.columns, self._image_column]))
        sampling, output_schema = settings.requests.sampling, settings.requests.output_schema
        self._system = [{"role": "system", "content": settings.system}] if settings.system else []
        self._sampled = sampling.temperature > 0
        self._gives_list = sampling.n > 1
        self._structure = Structure(output_schema) if output_schema is not None else None

        # Defaults are left out, so that a new sampling option does not change the keys of jobs that never use it.
        self.key_settings = sampling.model_dump(exclude_defaults=True, exclude={"max_tokens"})
        if self._sampled:
            self.key_settings["max_tokens"] = sampling.max_tokens
        else:
            self.max_tokens = sampling.max_tokens
        if self._structure:
            # As text, since the order of its properties is the order in which the model writes them.
            self.key_settings["output_schema"] = json.dumps(output_schema)

        one = self._structure.type if self._structure else pa.string()
        self.fields = [pa.field(settings.output_column, pa.list_(one) if self._gives_list else one)]
        self.health_check = encode(self._body("Say OK."))
        # Most rows are plain text, whose bodies differ only in that text.
        self._before, _, self._after = self.health_check.rpartition(b'"Say OK."')
        self._shared_bytes = len(self._before) + len(encode(self._prompter.fixed_start)) - 1

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return prompt_columns(settings) + ([settings.image_column] if settings.image_column else [])

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return not callable(settings.prompt)

    @classmethod
    def tokens_per_sample(cls, requests: RequestSettings) -> int:
        return requests.sampling.max_tokens

    def render_plain(self, partition: Partition) -> PlainRequests:
        if self._image_column:
            return PlainRequests()
        positions, texts = self._prompter.render_plain(partition)
        bodies = zip(map(self._text_body, texts), repeat(0))
        return PlainRequests(positions, bodies, sampled=self._sampled, shared_bytes=self._shared_bytes)

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:
        if self._image_column:
            self._images.read_ahead(row.get(self._image_column) for row in rows)

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        content = self._prompter.render(row)
        if self._image_column:
            digests, attachments = self._images.resolve(row.get(self._image_column))
            if digests:
                body = self._body(self._prompter.render_blank() if content is None else content)
                body = _with_images(body, digests)
                return RenderedRequest(encode(body), attachments=attachments, sampled=self._sampled)
            if not self._prompter.columns:
                return None
        if content is None:
            return None
        if type(content) is str:
            return RenderedRequest(self._text_body(content), sampled=self._sampled, shared_bytes=self._shared_bytes)
        return RenderedRequest(encode(self._body(content)), sampled=self._sampled)

    def read(self, payload: bytes) -> tuple[Any, ...]:
        answers = orjson.loads(payload)
        if self._structure:
            answers = [self._structure.parse(text) for text in answers]
        return (answers if self._gives_list else answers[0],)

    @classmethod
    def describe_model(cls, model: Model) -> str | None:
        return None if model.chat else "without a chat template"

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        return describe_prompt(body)

    def advice(self, table: Table) -> str | None:
        if not isinstance(self.settings.prompt, str):
            return None
        columns = self._prompter.columns
        rows = [[row.get(name) for name in columns] for row in next(table.partitions(columns)).records()]
        return prefix_advice(self.settings.prompt, rows)

    @classmethod
    def logged_request(cls, requests: RequestSettings, request: Request) -> Any:
        sampling = requests.sampling.model_dump(exclude_none=True)
        return super().logged_request(requests, request) | sampling | {"seed": request.seed}

    def openai_response(self, answer: dict[str, Any]) -> Any:
        outputs = answer["output"] if self._gives_list else [answer["output"]]
        texts = [jsontext.dumps(value).decode() for value in outputs] if self._structure else outputs
        reason, usage = answer["finish_reason"], openai_usage(answer)
        choices = [
            {"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
            for index, text in enumerate(texts)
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
        if not all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in content):
            raise RowError(INVALID_INPUT, "a list must hold token ids, or messages that each have a role")
        if not self.model.chat:
            raise RowError(INVALID_INPUT, "messages need a model with a chat template")
        if self._system and content[0]["role"] == "system":
            raise RowError(INVALID_INPUT, "the row has a system message, and so has the job")
        return {"messages": [*self._system, *map(self._message, content)]}

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        message = _canonical(message)
        parts = message.get("content")
        for part in parts if isinstance(parts, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            # The engine would fetch such an address itself, and what it got would not be part of the key.
            if kind not in ("text", "refusal") and not (kind == "image_url" and _is_inline(part.get("image_url"))):
                raise RowError(INVALID_INPUT, f"a message has a part of type {kind}; give images in image_column")
        return {"role": message["role"], **message}


def _is_inline(image: Any) -> bool:
    return isinstance(image, dict) and str(image.get("url")).startswith("data:")


def _canonical(value: Any) -> Any:
    """The same message gets the same key from JSON and from Parquet, which fills missing fields with nulls."""
    if isinstance(value, dict):
        return {name: _canonical(value[name]) for name in sorted(value) if value[name] is not None}
    return [_canonical(item) for item in value] if isinstance(value, list) else value


def _with_images(body: dict[str, Any], digests: list[str]) -> dict[str, Any]:
    asking = [message for message in body.get("messages", ()) if message["role"] == "user"]
    if not asking:
        raise RowError(INVALID_INPUT, "images need text or a user's message to go with")
    content = asking[-1].get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    asking[-1]["content"] = [*({"type": "image", "digest": digest} for digest in digests), *parts]
    return body
