"""The things that answer requests. A new one is a file here and a line in the table."""

from rowmill._util.imports import load
from rowmill.engines.base import Engine
from rowmill.job import Job
from rowmill.types import Model

__all__ = ["Engine", "create_engine", "engine_class"]

_ENGINES = {
    "vllm": "rowmill.engines.vllm.engine:VllmEngine",
    "transformers": "rowmill.engines.transformers:TransformersEngine",
    "openai": "rowmill.engines.openai.engine:OpenAIEngine",
    "kserve": "rowmill.engines.kserve.engine:KServeEngine",
}


def engine_class(name: str) -> type[Engine]:
    return load(_ENGINES[name])


def create_engine(job: Job, model: Model) -> Engine:
    return engine_class(model.engine)(job, model)
