"""A job's mode and engine, for tests that drive one by itself."""

from pathlib import Path

from rowmill.engines import create_engine
from rowmill.job.split import engine_settings, mode_settings
from rowmill.modes import mode_class


def mode_of(job, model, schema, scratch=Path()):
    return mode_class(job.mode)(mode_settings(job), model, schema, scratch)


def engine_of(job, model):
    return create_engine(engine_settings(job), model)
