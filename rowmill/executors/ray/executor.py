"""An executor whose engines are replicas on a Ray cluster. Only references to chunks pass through it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any, Self, TypeVar

from rowmill._util.event_loop import first_cause
from rowmill._util.humanize import count, duration
from rowmill.errors import EngineDown
from rowmill.executors import Progress
from rowmill.executors.base import Assignment, Executor
from rowmill.executors.ray.backlog import Work
from rowmill.executors.ray.connection import Node, connected, live_nodes
from rowmill.executors.ray.handle import inspect, stop_all
from rowmill.executors.ray.pool import ReplicaPool
from rowmill.executors.ray.remainder import remainders
from rowmill.executors.ray.sizing import ReplicaSize
from rowmill.executors.ray.worker_context import WorkerContext, worker_context
from rowmill.plan import Chunk, Plan

log = logging.getLogger(__name__)
T = TypeVar("T")

_LOOK_SECONDS = 1.0
_WARNING_SECONDS = 60.0
_RATES = ("requests_per_minute", "tokens_per_minute")


class RayExecutor(Executor):
    def __init__(self, assignment: Assignment, plan: Plan, on_progress: Callable[[Progress], None]) -> None:
        super().__init__(assignment, plan, on_progress)
        self._cluster = assignment.settings.cluster
        wanting = [chunk for chunk in plan.chunks if chunk.to_ask]
        self._works = {chunk.name: Work(chunk, position) for position, chunk in enumerate(wanting)}
        self._canary = Work(plan.canary, position=-2) if plan.canary else None
        self._pool = ReplicaPool(list(self._works.values()), self._canary, self.progress, self._remainders)
        self._stack = ExitStack()
        self._thread = ThreadPoolExecutor(1, "cluster")
        self._error: BaseException | None = None

    async def __aenter__(self) -> Self:
        self._reporting = asyncio.create_task(self.progress.report(self._on_progress))
        self._managing = asyncio.create_task(self._manage())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is None:
                await self._until(lambda: self._pool.finished)
                # A replica that dies takes its last counts with it.
                self.progress.answered = max(0, self.progress.total - self.progress.failed)
        finally:
            self._managing.cancel()
            with self._stack:
                try:
                    stop_all(list(self._pool.handles))
                finally:
                    self._reporting.cancel()
                    self._thread.shutdown()
                await asyncio.wait([self._managing, self._reporting])

    @property
    def cluster(self) -> dict[str, int]:
        """The most replicas that worked at once, and how often one was lost."""
        return {"replicas": self._pool.most_ready, "lost": self._pool.deaths}

    async def chunks(self) -> AsyncIterator[Chunk]:
        """Each of the plan's chunks once: those with nothing to ask, then each other when a replica wants it."""
        for chunk in self._plan.chunks:
            if chunk.name not in self._works:
                yield chunk
        wanting = [chunk for chunk in self._plan.chunks if chunk.name in self._works]
        for _ in wanting:
            await self._until(lambda: self._pool.due)
            yield wanting[self._pool.due.pop(0).position]

    async def send_canary(self, chunk: Chunk) -> None:
        """Returns at the chunk's first answer, leaving the rest in flight. Raises EngineDown if there is none."""
        await self._finish(self._canary)

    async def ask(self, chunk: Chunk) -> None:
        await self._finish(self._works.get(chunk.name))

    async def handed_over(self, chunk: Chunk) -> None:
        """Returns when the chunk is on its way to a replica."""
        await (self._works[chunk.name].asked if chunk.name in self._works else asyncio.Event()).wait()

    async def _finish(self, work: Work | None) -> None:
        if work:
            work.asked.set()
            await self._until(lambda: work.done)

    async def _until(self, condition: Callable[[], object]) -> None:
        await self._pool.until(lambda: self._error or condition())
        if self._error:
            raise self._error

    async def _manage(self) -> None:
        try:
            await self._blocking(self._stack.enter_context, connected(str(self._cluster.address)))
            context = await self._blocking(self._stack.enter_context, worker_context(self._assignment, self._plan))
            nodes = await self._blocking(live_nodes)
            engine, options = self._assignment.model.engine, self._assignment.engine.given_options
            size = ReplicaSize.of(self._cluster, engine, options, [node.resources for node in nodes])
            room = self._room(size, nodes)
            sizes = count(len(nodes), "node"), count(room, "replica")
            log.info("The Ray cluster has %s, with room for %s of %s.", *sizes, size)
            await inspect([node for node in nodes if size.fit(node.resources)], context)
            await self._keep_pool_sized(size, *self._share_rates(context, room))
        except Exception as error:
            self._error = first_cause(error)
            self._pool.notify()

    async def _keep_pool_sized(self, size: ReplicaSize, context: WorkerContext, fixed: int | None) -> None:
        pool, patience = self._pool, self._cluster.placement_timeout
        placed_at, warnings = time.monotonic(), 0
        async with asyncio.TaskGroup() as group:
            while not pool.finished:
                room = self._room(size, await self._blocking(live_nodes))
                pool.resize(fixed or max(1, room), size, context, group)
                if any(handle.node_id for handle in pool.handles):
                    placed_at, warnings = time.monotonic(), 0
                elif (waited := time.monotonic() - placed_at) > patience:
                    raise EngineDown(
                        f"For cluster.placement_timeout ({duration(patience)}), no Ray node had {size} free for a "
                        "replica. Add or free nodes, or change cluster.gpus_per_replica and cpus_per_replica, then "
                        "run again: stored answers are kept."
                    )
                elif waited > _WARNING_SECONDS * warnings and (waited > _WARNING_SECONDS or not room):
                    log.warning("Waiting for a Ray node with %s free, for up to %s.", size, duration(patience))
                    warnings = 2 * warnings + 2
                with suppress(TimeoutError):
                    await asyncio.wait_for(pool.until(lambda: pool.finished), _LOOK_SECONDS)

    def _room(self, size: ReplicaSize, nodes: list[Node]) -> int:
        return sum(size.fit(node.resources) for node in nodes if node.id not in self._pool.excluded_nodes)

    def _share_rates(self, context: WorkerContext, room: int) -> tuple[WorkerContext, int | None]:
        """A limit holds for the whole job, so under one the number of replicas is fixed and each gets its share."""
        settings = self._assignment.settings
        rates = {name: rate for name in _RATES if (rate := getattr(settings, name))}
        if not rates:
            return context, self._cluster.replicas
        most = max(1, min(self._cluster.replicas or room, len(self._works)))
        log.info("%s, each with an equal share of %s.", count(most, "replica").capitalize(), " and ".join(rates))
        shares: dict[str, Any] = {name: rate / most for name, rate in rates.items()}
        return context.with_assignment(replace(self._assignment, settings=replace(settings, **shares))), most

    async def _remainders(self, chunks: list[Chunk]) -> list[Chunk]:
        return await self._blocking(remainders, self._assignment, self._plan, chunks)

    async def _blocking(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(copy_context().run, function, *args))
