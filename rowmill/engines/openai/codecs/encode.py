"""Embeddings in OpenAI's form, and vLLM's classification."""

import base64
from abc import abstractmethod
from typing import Any

import numpy as np
import orjson

from rowmill.engines.http import HttpClient
from rowmill.engines.labels import OVERFLOW, Labels
from rowmill.engines.model_files import model_json
from rowmill.engines.openai.codecs.base import Endpoint, bad_reply
from rowmill.errors import BadJob, EngineDown, RowError
from rowmill.job import Job
from rowmill.types import Answer, Model, Request


class _EncodeEndpoint(Endpoint):
    """One text a request: the server batches them, and a reply to several would not say each one's tokens."""

    def __init__(self, job: Job, model: Model, served_name: str | None, path: str, settings: dict[str, Any]) -> None:
        super().__init__(job, model, served_name)
        self._path = path
        # vLLM reads -1 as the model's own limit.
        cut = {"truncate_prompt_tokens": -1} if job.truncate else {}
        self._tail = b"," + orjson.dumps(settings | cut | self.common)[1:]

    async def ask(self, client: HttpClient, request: Request) -> Answer:
        reply = await client.send(self._path, b'{"input"' + request.body[len(b'{"text"') : -1] + self._tail)
        try:
            parsed = orjson.loads(reply)
            [result] = parsed["data"]
            tokens = (parsed.get("usage") or {}).get("prompt_tokens")
            counted = type(tokens) is int and 0 <= tokens < 2**62
            return Answer(self._payload(result), prompt_tokens=tokens if counted else None)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise bad_reply(reply) from None

    @abstractmethod
    def _payload(self, result: dict[str, Any]) -> bytes: ...


class EmbedEndpoint(_EncodeEndpoint):
    def __init__(self, job: Job, model: Model, served_name: str | None) -> None:
        path = "/v1/embeddings" if model.engine == "vllm" else "/embeddings"
        super().__init__(job, model, served_name, path, {"encoding_format": "base64"})

    def vllm_options(self) -> dict[str, Any]:
        return {"runner": "pooling"}

    def _payload(self, result: dict[str, Any]) -> bytes:
        given = result["embedding"]
        # Some servers answer with numbers whatever format was asked for.
        vector = np.frombuffer(base64.b64decode(given, validate=True), "<f4") if type(given) is str else _floats(given)
        if not vector.size:
            raise ValueError(given)
        if not np.isfinite(vector).all():
            raise RowError(*OVERFLOW)
        return vector.tobytes()


class ClassifyEndpoint(_EncodeEndpoint):
    def __init__(self, job: Job, model: Model, served_name: str | None) -> None:
        # Without its activation, vLLM's `probs` are the logits.
        super().__init__(job, model, served_name, "/classify", {"use_activation": False})
        self._labels = Labels({})

    def vllm_options(self) -> dict[str, Any]:
        try:
            config = model_json(self.model, "config.json")
        except OSError as error:
            raise EngineDown(f"model: cannot read the labels of {self.model.name}: {error}") from error
        options = {name.replace("-", "_"): value for name, value in self.job.engine_options.items()}
        overrides = options.get("hf_overrides") or {}
        config |= orjson.loads(overrides) if isinstance(overrides, str) else overrides
        kinds = config.get("architectures") or []
        if "convert" not in options and any(kind.endswith(("ForCausalLM", "ForMaskedLM")) for kind in kinds):
            raise BadJob(f"{self.model.name} was not trained to classify text. Choose another model or another mode.")
        self._labels = Labels(config)
        return {"runner": "pooling"}

    def _payload(self, result: dict[str, Any]) -> bytes:
        [payload] = self._labels.payloads(_floats(result["probs"])[None])
        if isinstance(payload, RowError):
            raise payload
        return payload


def _floats(values: Any) -> np.ndarray:
    vector = np.array(values, "<f4")
    if vector.ndim != 1:
        raise ValueError(values)
    return vector
