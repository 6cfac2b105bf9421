"""Scores from `/rerank`, in the form that Cohere began and vLLM and others follow."""

import math
from typing import Any

import orjson

from rowmill.engines.codec import Codec, HttpRequest, Target, token_count
from rowmill.engines.openai.codecs.embed import truncation
from rowmill.job.settings import RequestSettings
from rowmill.types import PairPrompt, Reply, Request, Score


class RerankCodec(Codec):
    """One document a request: some servers score a document by comparing it with the others."""

    def __init__(self, requests: RequestSettings, target: Target) -> None:
        super().__init__(requests, target)
        self._fields = self._over(truncation(requests))

    def encode(self, request: Request) -> HttpRequest:
        pair = request.prompt()
        assert isinstance(pair, PairPrompt)
        return HttpRequest("/rerank", orjson.dumps({"query": pair.query, "documents": [pair.text]} | self._fields))

    def _decode(self, body: bytes) -> Reply:
        parsed = orjson.loads(body)
        [result] = parsed["results"]
        usage, score = parsed.get("usage") or {}, finite(result["relevance_score"])
        return Reply(self._score(score), token_count(usage.get("prompt_tokens", usage.get("total_tokens"))))

    def _score(self, given: float) -> Score:
        return Score(given)


def finite(score: Any) -> float:
    if type(score) not in (int, float) or not math.isfinite(score):
        raise ValueError(score)
    return float(score)
