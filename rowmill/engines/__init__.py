"""The things that answer requests. A new one is a file here and a line in the table."""

from rowmill.engines.base import Engine
from rowmill.exchange import Model
from rowmill.job import Job
from rowmill.loading import load

__all__ = ["Engine", "create_engine", "engine_class"]

_ENGINES = {
    "vllm": "rowmill.engines.vllm:VllmEngine",
    "transformers": "rowmill.engines.embedded:TransformersEngine",
    "openai": "rowmill.engines.openai:OpenAIEngine",
    "kserve": "rowmill.engines.kserve:KServeEngine",
}


def engine_class(name: str) -> type[Engine]:
    return load(_ENGINES[name])


def create_engine(job: Job, model: Model) -> Engine:
    return engine_class(model.engine)(job, model)
