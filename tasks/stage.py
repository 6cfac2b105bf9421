"""What the uncached tasks share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar, cast

import duckdb
from prefect import task
from prefect.cache_policies import NO_CACHE

from rowmill._util.secrets import redact
from rowmill.errors import StorageError
from rowmill.pipeline.manifest import Record
from rowmill.pipeline.run import Run
from rowmill.tasks.history import count_task_run

P = ParamSpec("P")
T = TypeVar("T")


def stage(function: Callable[Concatenate[Run, P], T]) -> Callable[Concatenate[Run, P], T]:
    """A timed task that is never cached: its result refers to this run's own scratch folder."""

    @wraps(function)
    def measured(run: Run, *args: P.args, **kwargs: P.kwargs) -> T:
        count_task_run()
        with hiding_secrets(), timed(run, function.__name__):
            return function(run, *args, **kwargs)

    name = function.__name__.replace("_", " ")
    wrapped = task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(measured)
    return cast(Callable[Concatenate[Run, P], T], wrapped)


@contextmanager
def timed(run: Run, name: str) -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
        Record(run).add(timings={name: round(time.monotonic() - began, 3)})
    except (OSError, duckdb.IOException) as error:
        raise StorageError(
            f"{name.replace('_', ' ')}: {error}. If {run.scratch.parent} is full, free some space or set scratch to a "
            "larger disk, and run again: stored answers are kept."
        ) from error


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Prefect keeps an error's message as the state of its run."""
    try:
        yield
    except Exception as error:
        error.args = tuple(redact(part) if type(part) is str else part for part in error.args)
        raise
