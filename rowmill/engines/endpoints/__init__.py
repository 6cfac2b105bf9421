"""How each mode is spoken to vLLM and to OpenAI-compatible servers."""

from rowmill.engines.endpoints.base import Endpoint
from rowmill.exchange import Model
from rowmill.job import Job
from rowmill.loading import load

__all__ = ["Endpoint", "create_endpoint"]

_ENDPOINTS = {
    "generate": "rowmill.engines.endpoints.generate:GenerateEndpoint",
    "classify": "rowmill.engines.endpoints.encode:ClassifyEndpoint",
    "embed": "rowmill.engines.endpoints.encode:EmbedEndpoint",
    "raw": "rowmill.engines.endpoints.raw:RawEndpoint",
}


def create_endpoint(job: Job, model: Model, served_name: str | None) -> Endpoint:
    return load(_ENDPOINTS[job.mode])(job, model, served_name)
