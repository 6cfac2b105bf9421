"""Text from a language model."""

import json
from itertools import repeat
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rowmill.data import Partition
from rowmill.errors import BadJob, RowError
from rowmill.job import Job
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest
from rowmill.modes.prompt import Prompt, encode, find_column
from rowmill.modes.structured import Structure
from rowmill.types import Model


class Generate(Mode):
    def __init__(self, job: Job, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(job, model, schema, scratch)
        for name in ("system", "image_column"):
            if getattr(job, name) and not model.chat:
                raise BadJob(
                    f"{name} needs chat messages, but {model.name or 'the server'} is sent plain text. "
                    f"Use a chat model, or remove {name}."
                )
        self._prompt = Prompt(job, schema)
        self.columns = list(self._prompt.columns)
        self._image_column = None
        if job.image_column:
            from rowmill.media.images import ImageResolver

            self._image_column = find_column(job, schema, job.image_column, f"image_column is {job.image_column}")
            self._images = ImageResolver(job, scratch)
            self.columns = list(dict.fromkeys([*self.columns, self._image_column]))
        self._system = [{"role": "system", "content": job.system}] if job.system else []
        self._sampled = job.sampling.temperature > 0
        self._structure = Structure(job.output_schema) if job.output_schema is not None else None

        # Defaults are left out, so that a new sampling option does not change the keys of jobs that never use it.
        self.settings = job.sampling.model_dump(exclude_defaults=True, exclude={"max_tokens"})
        if self._sampled:
            self.settings["max_tokens"] = job.sampling.max_tokens
        else:
            self.max_tokens = job.sampling.max_tokens
        if self._structure:
            # As text, since the order of its properties is the order in which the model writes them.
            self.settings["output_schema"] = json.dumps(job.output_schema)

        one = self._structure.type if self._structure else pa.string()
        self.fields = [pa.field(job.output_column, pa.list_(one) if job.sampling.n > 1 else one)]
        self.witness = encode(self._body("Say OK."))
        # Most rows are plain text, whose bodies differ only in that text.
        self._before, _, self._after = self.witness.rpartition(b'"Say OK."')
        self._shared_bytes = len(self._before) + len(encode(self._prompt.fixed_start)) - 1

    def render_plain(self, batch: Partition) -> PlainRequests:
        if self._image_column:
            return PlainRequests()
        positions, texts = self._prompt.render_plain(batch)
        bodies = zip(map(self._text_body, texts), repeat(0))
        return PlainRequests(positions, bodies, self._sampled, self._shared_bytes)

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:
        if self._image_column:
            self._images.read_ahead(row.get(self._image_column) for row in rows)

    def draft(self, row: dict[str, Any]) -> RenderedRequest | None:
        content = self._prompt.render(row)
        if self._image_column:
            digests, attachments = self._images.resolve(row.get(self._image_column))
            if digests:
                request = self._body(self._prompt.render_blank() if content is None else content)
                return RenderedRequest(encode(_with_images(request, digests)), None, attachments, self._sampled)
            if not self._prompt.columns:
                return None
        if type(content) is str:
            return RenderedRequest(self._text_body(content), None, None, self._sampled, 0, "", self._shared_bytes)
        return None if content is None else RenderedRequest(encode(self._body(content)), sampled=self._sampled)

    def read(self, payload: bytes) -> tuple[Any, ...]:
        answers = orjson.loads(payload)
        if self._structure:
            answers = [self._structure.parse(text) for text in answers]
        return (answers if self.job.sampling.n > 1 else answers[0],)

    def _text_body(self, text: str) -> bytes:
        return b"%b%b%b" % (self._before, encode(text), self._after)

    def _body(self, content: str | list[Any]) -> dict[str, Any]:
        if isinstance(content, str):
            if self.model.chat:
                return {"messages": [*self._system, {"role": "user", "content": content}]}
            return {"prompt": content}
        if all(type(item) is int for item in content):
            if self._system:
                raise RowError("invalid input", "token ids cannot take a system prompt")
            return {"prompt": content}
        if not all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in content):
            raise RowError("invalid input", "a list must hold token ids, or messages that each have a role")
        if not self.model.chat:
            raise RowError("invalid input", "messages need a model with a chat template")
        if self._system and content[0]["role"] == "system":
            raise RowError("invalid input", "the row has a system message, and so has the job")
        return {"messages": [*self._system, *map(self._message, content)]}

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        message = _canonical(message)
        parts = message.get("content")
        for part in parts if isinstance(parts, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            # The engine would fetch such an address itself, and what it got would not be part of the key.
            if kind not in ("text", "refusal") and not (kind == "image_url" and _is_inline(part.get("image_url"))):
                raise RowError("invalid input", f"a message has a part of type {kind}; give images in image_column")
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
        raise RowError("invalid input", "images need text or a user's message to go with")
    content = asking[-1].get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    asking[-1]["content"] = [*({"type": "image", "digest": digest} for digest in digests), *parts]
    return body
