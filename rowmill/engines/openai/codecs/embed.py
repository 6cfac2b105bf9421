"""Embeddings in OpenAI's form."""

import base64
from abc import abstractmethod
from typing import Any, cast

import numpy as np
import orjson

from rowmill.engines.codec import GroupCodec, HttpRequest, Target, token_count
from rowmill.engines.labels import OVERFLOW
from rowmill.errors import RowError
from rowmill.job.settings import RequestSettings
from rowmill.types import ChatPrompt, Classification, Embedding, Prompt, Reply, Request, TextPrompt


class PoolingCodec(GroupCodec):
    """A server that Rowmill did not start gets one text a request: a reply to several lacks each one's tokens."""

    def __init__(self, requests: RequestSettings, target: Target, fields: dict[str, Any]) -> None:
        super().__init__(requests, target)
        self._fields = self._over(fields | truncation(requests))

    def encode(self, request: Request) -> HttpRequest:
        prompt = request.prompt()
        assert isinstance(prompt, TextPrompt | ChatPrompt)
        # OpenAI's form has no images. vLLM takes one as a chat message.
        content = {"input": prompt.text} if isinstance(prompt, TextPrompt) else {"messages": prompt.messages}
        return HttpRequest(self._path(), orjson.dumps(content | self._fields))

    def encode_group(self, prompts: list[Prompt]) -> HttpRequest:
        texts = [cast(TextPrompt, prompt).text for prompt in prompts]
        return HttpRequest(self._path(), orjson.dumps({"input": texts} | self._fields))

    def _decode_result(self, result: dict[str, Any]) -> Reply:
        return Reply(self._output(result))

    def _decode(self, body: bytes) -> Reply:
        parsed = orjson.loads(body)
        [result] = parsed["data"]
        return Reply(self._output(result), token_count((parsed.get("usage") or {}).get("prompt_tokens")))

    @abstractmethod
    def _path(self) -> str: ...

    @abstractmethod
    def _output(self, result: dict[str, Any]) -> Classification | Embedding: ...


class EmbedCodec(PoolingCodec):
    def __init__(self, requests: RequestSettings, target: Target) -> None:
        super().__init__(requests, target, {"encoding_format": "base64"})

    def _path(self) -> str:
        return f"{self._v1}/embeddings"

    def _output(self, result: dict[str, Any]) -> Embedding:
        given = result["embedding"]
        # Some servers answer with numbers whatever format was asked for.
        vector = np.frombuffer(base64.b64decode(given, validate=True), "<f4") if type(given) is str else floats(given)
        if not vector.size:
            raise ValueError(given)
        if not np.isfinite(vector).all():
            raise RowError(*OVERFLOW)
        return Embedding(vector)


def truncation(requests: RequestSettings) -> dict[str, Any]:
    # vLLM reads -1 as the model's own limit.
    return {"truncate_prompt_tokens": -1} if requests.truncate else {}


def floats(values: Any) -> np.ndarray:
    vector = np.array(values, "<f4")
    if vector.ndim != 1:
        raise ValueError(values)
    return vector
