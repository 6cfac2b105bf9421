"""A reply as the store keeps it."""

from typing import NamedTuple

import orjson

from rowmill.types import Classification, Embedding, Reply


class Answer(NamedTuple):
    """`payload` depends on the mode, and is the same on every engine:

    - generate: a JSON array of `n` texts
    - classify: JSON, `{"label": text, "logits": [...], "probabilities": [...]}`
    - embed: little-endian float32 values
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
            payload = orjson.dumps([sample.text for sample in output])
        elif isinstance(output, Classification):
            payload = orjson.dumps(output._asdict(), option=orjson.OPT_SERIALIZE_NUMPY)
        elif isinstance(output, Embedding):
            payload = output.vector.tobytes()
        else:
            payload = output.json
        return cls(payload, reply.finish_reason, reply.prompt_tokens, reply.completion_tokens)
