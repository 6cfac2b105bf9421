"""The things that answer requests. A new one is a folder here and a line in the table."""

from rowmill._util.imports import load
from rowmill.engines.base import Engine
from rowmill.job.settings import EngineSettings
from rowmill.types import Model

__all__ = ["Engine", "create_engine", "engine_class"]

ENGINES = {
    "vllm": "rowmill.engines.vllm.engine:VllmEngine",
    "transformers": "rowmill.engines.transformers.engine:TransformersEngine",
    "openai": "rowmill.engines.openai.engine:OpenAIEngine",
    "kserve": "rowmill.engines.kserve.engine:KServeEngine",
}


def engine_class(name: str) -> type[Engine]:
    return load(ENGINES[name])


def create_engine(settings: EngineSettings, model: Model) -> Engine:
    return engine_class(model.engine)(settings, model)
