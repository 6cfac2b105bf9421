"""A job's mode and engine, for tests that drive one by itself."""

from pathlib import Path

from rowmill.engines import create_engine
from rowmill.job.split import engine_settings, mode_settings
from rowmill.modes import mode_class


def mode_of(job, model, schema, scratch=Path()):
    settings = mode_settings(job)
    return mode_class(settings.requests.kind)(settings, model, schema, scratch)


def engine_of(job, model):
    return create_engine(engine_settings(job), model)
