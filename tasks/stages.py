"""The stages that are one task each. None is cached: its result refers to this run's own scratch folder."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import task
from prefect.cache_policies import NO_CACHE

from rowmill.pipeline import stages
from rowmill.tasks.history import count_task_run

P = ParamSpec("P")
T = TypeVar("T")


def _as_task(stage: Callable[P, T]) -> Callable[P, T]:
    @wraps(stage)
    def counted(*args: P.args, **kwargs: P.kwargs) -> T:
        count_task_run()
        return stage(*args, **kwargs)

    name = stage.__name__.replace("_", " ")

    def run_name(parameters: dict[str, Any]) -> str:
        step = getattr(parameters.get("step"), "name", None)
        return name if step is None else step if name == "transform" else f"{step}: {name}"

    as_task = task(name=name, task_run_name=cast(Any, run_name), cache_policy=NO_CACHE, persist_result=False)
    return cast(Callable[P, T], as_task(counted))


ingest = _as_task(stages.ingest)
check_input = _as_task(stages.check_input)
plan = _as_task(stages.plan)
sample = _as_task(stages.sample)
calibrate = _as_task(stages.calibrate)
merge = _as_task(stages.merge)
transform = _as_task(stages.transform)
assemble = _as_task(stages.assemble)
check_output = _as_task(stages.check_output)
publish = _as_task(stages.publish)
