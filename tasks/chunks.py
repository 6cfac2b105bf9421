"""Inference: one cached task for each chunk, all on one event loop and one executor."""

from contextlib import AbstractAsyncContextManager
from typing import Any, cast

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import AsyncClientContext, TaskRunContext

from rowmill.executors import Executor
from rowmill.executors.driver import ChunkRunner
from rowmill.pipeline import stages
from rowmill.plan import Chunk, Plan
from rowmill.steps import ModelStep
from rowmill.tasks.history import count_task_run


def _cache_key(context: TaskRunContext, parameters: dict[str, Any]) -> str:
    return f"rowmill-chunk-{parameters['chunk'].digest}"


def _run_name(parameters: dict[str, Any]) -> str:
    step, name = parameters["executor"].progress.step, parameters["chunk"].name.replace("canary", "probe")
    return f"{step}: {name}" if step else name


@task(name="probe", task_run_name=cast(Any, _run_name), cache_policy=NO_CACHE, persist_result=False)
async def send_canary(executor: Executor, chunk: Chunk) -> None:
    await executor.send_canary(chunk)


@task(
    name="infer",
    task_run_name=cast(Any, _run_name),
    cache_key_fn=_cache_key,
    persist_result=True,
    result_serializer="json",
)
async def infer_chunk(executor: Executor, chunk: Chunk) -> str:
    await executor.ask(chunk)
    return chunk.digest


# The store is the only truth: Prefect's cache is trusted only for a chunk whose keys the store holds.
_infer_chunk_again = infer_chunk.with_options(refresh_cache=True)


class _AsTasks(ChunkRunner):
    def session(self) -> AbstractAsyncContextManager[object]:
        return AsyncClientContext.get_or_create()

    async def run_canary(self, executor: Executor, chunk: Chunk) -> None:
        count_task_run()
        await send_canary(executor, chunk)

    async def run_chunk(self, executor: Executor, chunk: Chunk) -> bool:
        count_task_run()
        chunk_task: Any = _infer_chunk_again if chunk.missing else infer_chunk
        state = await chunk_task(executor, chunk, return_state=True)
        if not state.is_completed():
            await state.aresult()
        return state.name == "Cached"


def infer(plan: Plan, step: ModelStep) -> None:
    stages.infer(plan, step, _AsTasks())
