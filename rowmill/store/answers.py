"""A reply as the store keeps it."""

from itertools import chain
from typing import Any, NamedTuple

import orjson

from rowmill.types import Choice, Classification, Embedding, Reply, Sample

TOKEN_DETAILS = ("cached_tokens", "reasoning_tokens")
_REST_OF_A_SAMPLE = ("reasoning", "tool_calls", "logprobs")


class Answer(NamedTuple):
    """`payload` depends on the mode, and is the same on every engine:

    - generate: a JSON array of `n` texts, and after them an object if the reply has more: see `read_texts`
    - generate with choices: JSON, `{"label": text, "probabilities": [...], "mass": number}`, and token details
    - classify: JSON, `{"label": text, "logits": [...], "probabilities": [...]}`
    - embed: little-endian float32 values
    - rerank: a JSON number
    - transcribe: a JSON string
    - predict: JSON, `{output name: this row's value, ...}`
    - raw: the server's JSON reply
    """

    payload: bytes
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    @classmethod
    def of(cls, reply: Reply) -> "Answer":
        output = reply.output
        if isinstance(output, list):
            texts, rest = [sample.text for sample in output], _rest_of(output) | _token_details(reply)
            payload = orjson.dumps([*texts, rest] if rest else texts, default=tuple)
        elif isinstance(output, Choice):
            payload = orjson.dumps(output._asdict() | _token_details(reply))
        elif isinstance(output, Classification):
            payload = orjson.dumps(output._asdict(), option=orjson.OPT_SERIALIZE_NUMPY)
        elif isinstance(output, Embedding):
            payload = output.vector.tobytes()
        else:
            payload = output.json
        return cls(payload, reply.finish_reason, reply.prompt_tokens, reply.completion_tokens)


def read_texts(payload: bytes) -> tuple[list[str], dict[str, Any]]:
    """A generated reply's texts, and the rest of it.

    The rest has only what the reply had: TOKEN_DETAILS, and `reasoning`, `tool_calls` and `logprobs` as lists with an
    item for each text. A `ToolCall` or a `TokenLogprob` is an array of its fields.
    """
    texts = orjson.loads(payload)
    rest = texts.pop() if type(texts[-1]) is dict else {}
    return texts, rest


def read_single_texts(payloads: list[bytes]) -> list[str] | None:
    """Each generated reply's one text. None if any has more than that."""
    texts = list(chain.from_iterable(orjson.loads(b"[%b]" % b",".join(payloads))))
    return texts if len(texts) == len(payloads) else None


def _rest_of(samples: list[Sample]) -> dict[str, Any]:
    if not any(sample.reasoning or sample.tool_calls or sample.logprobs for sample in samples):
        return {}
    columns = {name: [getattr(sample, name) for sample in samples] for name in _REST_OF_A_SAMPLE}
    return {name: values for name, values in columns.items() if any(values)}


def _token_details(reply: Reply) -> dict[str, int]:
    if reply.cached_tokens is None and reply.reasoning_tokens is None:
        return {}
    return {name: number for name in TOKEN_DETAILS if (number := getattr(reply, name)) is not None}
