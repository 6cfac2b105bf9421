"""How each mode is spoken to vLLM and to OpenAI-compatible servers."""

from rowmill._util.imports import load
from rowmill.engines.openai.codecs.base import Endpoint
from rowmill.job import Job
from rowmill.types import Model

__all__ = ["Endpoint", "create_endpoint"]

_ENDPOINTS = {
    "generate": "rowmill.engines.openai.codecs.generate:GenerateEndpoint",
    "classify": "rowmill.engines.openai.codecs.encode:ClassifyEndpoint",
    "embed": "rowmill.engines.openai.codecs.encode:EmbedEndpoint",
    "raw": "rowmill.engines.openai.codecs.raw:RawEndpoint",
}


def create_endpoint(job: Job, model: Model, served_name: str | None) -> Endpoint:
    return load(_ENDPOINTS[job.mode])(job, model, served_name)
