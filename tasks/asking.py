"""Inference: one cached task for each chunk, all on one event loop and one runner."""

import asyncio
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import AsyncClientContext, TaskRunContext

from rowmill.executors import Runner
from rowmill.executors.loop import run_until_signal
from rowmill.executors.ray import check_job
from rowmill.pipeline.manifest import Record
from rowmill.pipeline.run import Run
from rowmill.plan import Chunk, Plan
from rowmill.tasks.history import count_task_run
from rowmill.tasks.stage import timed

if TYPE_CHECKING:
    from rowmill.executors.ray.executor import RayExecutor

_runner: ContextVar["Runner | RayExecutor"] = ContextVar("runner")


def _cache_key(context: TaskRunContext, parameters: dict[str, Any]) -> str:
    return f"rowmill-chunk-{parameters['chunk'].digest}"


@task(name="probe", task_run_name="probe", cache_policy=NO_CACHE, persist_result=False)
async def probe(chunk: Chunk) -> None:
    count_task_run()
    await _runner.get().probe(chunk)


@task(
    name="infer", task_run_name="{chunk.name}", cache_key_fn=_cache_key, persist_result=True, result_serializer="json"
)
async def infer_chunk(chunk: Chunk) -> str:
    await _runner.get().ask(chunk)
    return chunk.digest


# The store is the only truth: Prefect's cache is trusted only for a chunk whose keys the store holds.
_infer_chunk_again = infer_chunk.with_options(refresh_cache=True)


def infer(run: Run, plan: Plan) -> None:
    with timed(run, "infer"):
        run_until_signal(_infer(run, plan))


async def _infer(run: Run, plan: Plan) -> None:
    runner, tasks = _create_runner(run, plan), []
    _runner.set(runner)
    try:
        async with AsyncClientContext.get_or_create(), runner:
            if plan.probe:
                await probe(plan.probe)
            async with asyncio.TaskGroup() as group:
                async for chunk in _in_order(plan) if isinstance(runner, Runner) else runner.chunks():
                    tasks.append(group.create_task(_run_chunk(chunk)))
                    handed_over = group.create_task(runner.handed_over(chunk))
                    await asyncio.wait([tasks[-1], handed_over], return_when=asyncio.FIRST_COMPLETED)
                    handed_over.cancel()
    finally:
        progress = runner.progress
        Record(run).add(
            requests={"distinct": plan.requests, "asked": progress.done, "retries": progress.retries},
            timings={"engine_start": round(progress.engine_start_seconds, 3)},
            _timeline=progress.timeline,
            **{} if isinstance(runner, Runner) else {"cluster": runner.summary},
        )
    Record(run).add(chunks={"total": len(tasks), "cached": sum(task.result() for task in tasks)})


def _create_runner(run: Run, plan: Plan) -> "Runner | RayExecutor":
    if not (run.job.cluster.address and plan.missing):
        return Runner(run, plan)
    check_job(run)
    from rowmill.executors.ray.executor import RayExecutor

    return RayExecutor(run, plan)


async def _in_order(plan: Plan) -> AsyncIterator[Chunk]:
    for chunk in plan.chunks:
        yield chunk


async def _run_chunk(chunk: Chunk) -> bool:
    """Whether Prefect had it cached."""
    count_task_run()
    chunk_task: Any = _infer_chunk_again if chunk.missing else infer_chunk
    state = await chunk_task(chunk, return_state=True)
    if not state.is_completed():
        await state.aresult()
    return state.name == "Cached"
