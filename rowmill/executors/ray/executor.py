"""A runner whose engines are replicas on a Ray cluster. Only references to chunks pass through it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any, Self, TypeVar

from rowmill._util.humanize import count, duration
from rowmill.errors import EngineDown
from rowmill.executors import Progress
from rowmill.executors.online.executor import first_cause
from rowmill.executors.ray.backlog import Work
from rowmill.executors.ray.connection import Node, connected, live_nodes
from rowmill.executors.ray.handle import inspect, stop_all
from rowmill.executors.ray.pool import ReplicaPool
from rowmill.executors.ray.remainder import remainders
from rowmill.executors.ray.sizing import Needs
from rowmill.executors.ray.worker_context import WorkerContext, briefing
from rowmill.pipeline.run import Run
from rowmill.plan import Chunk, Plan

log = logging.getLogger(__name__)
T = TypeVar("T")

_LOOK_SECONDS = 1.0
_WARNING_SECONDS = 60.0
_RATES = ("requests_per_minute", "tokens_per_minute")


class RayExecutor:
    """Like `Runner`, but it says which chunk is next. Leaving stores what has arrived and stops every engine.

    An error that stops the run is raised by every call that is waiting then, and by every later one.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run = run
        self._plan = plan
        self.progress = Progress(plan.missing)
        wanting = [chunk for chunk in plan.chunks if chunk.missing > len(chunk.probed)]
        self._works = {chunk.name: Work(chunk, position) for position, chunk in enumerate(wanting)}
        self._probe = Work(plan.probe, -2) if plan.probe else None
        self._crew = ReplicaPool(list(self._works.values()), self._probe, self.progress, self._remainders)
        self._stack = ExitStack()
        self._thread = ThreadPoolExecutor(1, "cluster")
        self._error: BaseException | None = None

    async def __aenter__(self) -> Self:
        self._reporting = asyncio.create_task(self.progress.report())
        self._managing = asyncio.create_task(self._manage())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is None:
                await self._until(lambda: self._crew.finished)
                # A replica that dies takes its last counts with it.
                self.progress.answered = max(0, self.progress.total - self.progress.failed)
        finally:
            self._managing.cancel()
            with self._stack:
                try:
                    stop_all(list(self._crew.handles))
                finally:
                    self._reporting.cancel()
                    self._thread.shutdown()
                await asyncio.wait([self._managing, self._reporting])

    @property
    def summary(self) -> dict[str, int]:
        """The most replicas that worked at once, and how often one was lost."""
        return {"replicas": self._crew.most_ready, "lost": self._crew.deaths}

    async def chunks(self) -> AsyncIterator[Chunk]:
        """Each of the plan's chunks once: those with nothing to ask, then each other when a replica wants it."""
        for chunk in self._plan.chunks:
            if chunk.name not in self._works:
                yield chunk
        wanting = [chunk for chunk in self._plan.chunks if chunk.name in self._works]
        for _ in wanting:
            await self._until(lambda: self._crew.due)
            yield wanting[self._crew.due.pop(0).position]

    async def probe(self, chunk: Chunk) -> None:
        """Returns at the chunk's first answer, leaving the rest in flight. Raises EngineDown if there is none."""
        await self._finish(self._probe)

    async def ask(self, chunk: Chunk) -> None:
        """Returns once each of the chunk's requests has a stored answer or a recorded failure."""
        await self._finish(self._works.get(chunk.name))

    async def handed_over(self, chunk: Chunk) -> None:
        """Returns when the chunk is on its way to a replica."""
        await (self._works[chunk.name].asked if chunk.name in self._works else asyncio.Event()).wait()

    async def _finish(self, work: Work | None) -> None:
        if work:
            work.asked.set()
            await self._until(lambda: work.done)

    async def _until(self, condition: Callable[[], object]) -> None:
        await self._crew.until(lambda: self._error or condition())
        if self._error:
            raise self._error

    async def _manage(self) -> None:
        try:
            await self._blocking(self._stack.enter_context, connected(str(self._run.job.cluster.address)))
            brief = await self._blocking(self._stack.enter_context, briefing(self._run, self._plan))
            nodes = await self._blocking(live_nodes)
            needs = Needs.of(self._run, [node.resources for node in nodes])
            room = self._room(needs, nodes)
            sizes = count(len(nodes), "node"), count(room, "replica")
            log.info("The Ray cluster has %s, with room for %s of %s.", *sizes, needs)
            await inspect([node for node in nodes if needs.fit(node.resources)], brief)
            await self._keep_staffed(needs, *self._share_rates(brief, room))
        except Exception as error:
            self._error = first_cause(error)
            self._crew.notify()

    async def _keep_staffed(self, needs: Needs, brief: WorkerContext, fixed: int | None) -> None:
        crew, patience = self._crew, self._run.job.cluster.placement_timeout
        placed_at, warnings = time.monotonic(), 0
        async with asyncio.TaskGroup() as group:
            while not crew.finished:
                room = self._room(needs, await self._blocking(live_nodes))
                crew.resize(fixed or max(1, room), needs, brief, group)
                if any(handle.node_id for handle in crew.handles):
                    placed_at, warnings = time.monotonic(), 0
                elif (waited := time.monotonic() - placed_at) > patience:
                    raise EngineDown(
                        f"For cluster.placement_timeout ({duration(patience)}), no Ray node had {needs} free for a "
                        "replica. Add or free nodes, or change cluster.gpus_per_replica and cpus_per_replica, then "
                        "run again: stored answers are kept."
                    )
                elif waited > _WARNING_SECONDS * warnings and (waited > _WARNING_SECONDS or not room):
                    log.warning("Waiting for a Ray node with %s free, for up to %s.", needs, duration(patience))
                    warnings = 2 * warnings + 2
                with suppress(TimeoutError):
                    await asyncio.wait_for(crew.until(lambda: crew.finished), _LOOK_SECONDS)

    def _room(self, needs: Needs, nodes: list[Node]) -> int:
        return sum(needs.fit(node.resources) for node in nodes if node.id not in self._crew.barred)

    def _share_rates(self, brief: WorkerContext, room: int) -> tuple[WorkerContext, int | None]:
        """A limit holds for the whole job, so under one the number of replicas is fixed and each gets its share."""
        job = brief.run.job
        rates: dict[str, Any] = {name: rate for name in _RATES if (rate := getattr(job, name))}
        if not rates:
            return brief, job.cluster.replicas
        most = max(1, min(job.cluster.replicas or room, len(self._works)))
        log.info("%s, each with an equal share of %s.", count(most, "replica").capitalize(), " and ".join(rates))
        job = job.model_copy(update={name: rate / most for name, rate in rates.items()})
        return replace(brief, run=replace(brief.run, job=job)), most

    async def _remainders(self, chunks: list[Chunk]) -> list[Chunk]:
        return await self._blocking(remainders, self._run, self._plan, chunks)

    async def _blocking(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(copy_context().run, function, *args))
