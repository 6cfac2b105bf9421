"""An executor whose engines are replicas on a Ray cluster. Only references to chunks pass through it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from contextvars import copy_context
from dataclasses import replace
from typing import Any, Self, TypeVar

from rowmill._util.event_loop import first_cause
from rowmill._util.humanize import count
from rowmill.executors import Progress
from rowmill.executors.base import Assignment, Executor
from rowmill.executors.ray.chunk_queue import ChunkQueue
from rowmill.executors.ray.connection import connected, live_nodes
from rowmill.executors.ray.pool import ReplicaPool
from rowmill.executors.ray.replica import Report
from rowmill.executors.ray.replica_setup import replica_setup
from rowmill.executors.ray.shared_folder import shared_folder
from rowmill.executors.ray.sizing import ReplicaSize
from rowmill.plan import Chunk, Plan

log = logging.getLogger(__name__)
T = TypeVar("T")

_RATES = ("requests_per_minute", "tokens_per_minute")


class RayExecutor(Executor):
    """Replicas take chunks by themselves, so `ask` only waits."""

    def __init__(self, assignment: Assignment, plan: Plan, on_progress: Callable[[Progress], None]) -> None:
        super().__init__(assignment, plan, on_progress)
        self._chunks = ChunkQueue(plan)
        self._pool = ReplicaPool(assignment, self._chunks, self.progress, self._take_report)
        self._stack = ExitStack()
        self._thread = ThreadPoolExecutor(1, "cluster")

    async def __aenter__(self) -> Self:
        self._reporting = asyncio.create_task(self.progress.report(self._on_progress))
        self._running = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is None:
                await self._unless_stopped(asyncio.shield(self._running))
                # A replica that dies takes its last counts with it.
                self.progress.answered = max(0, self.progress.total - self.progress.failed)
        finally:
            self._running.cancel()
            with self._stack:
                try:
                    self._pool.stop()
                finally:
                    self._reporting.cancel()
                    self._thread.shutdown()
                await asyncio.gather(self._running, self._reporting, return_exceptions=True)

    @property
    def cluster(self) -> dict[str, int]:
        """The most replicas that worked at once, and how often one was lost."""
        return {"replicas": self._pool.most_ready, "lost": self._pool.deaths}

    async def chunks(self) -> AsyncIterator[Chunk]:
        """Each of the plan's chunks once: those with nothing to ask, then each other when a replica begins it."""
        wanting = {chunk.name: chunk for chunk in self._plan.chunks if chunk.to_ask}
        for chunk in self._plan.chunks:
            if chunk.name not in wanting:
                yield chunk
        for _ in wanting:
            yield wanting[await self._unless_stopped(self._chunks.begun.get())]

    async def send_canary(self, chunk: Chunk) -> None:
        """Returns at the chunk's verdict, leaving the rest in flight. Raises EngineDown if all of it fails."""
        await self._unless_stopped(self._chunks.canary_passed.wait())

    async def ask(self, chunk: Chunk) -> None:
        if chunk.to_ask:
            await self._unless_stopped(self._chunks.finished[chunk.name].wait())

    async def handed_over(self, chunk: Chunk) -> None:
        """At once: `chunks` sets the pace."""

    async def _run(self) -> None:
        assignment, cluster = self._assignment, self._assignment.settings.cluster
        await self._enter(connected(str(cluster.address)))
        folder = await self._enter(shared_folder(assignment.cache.store_root))
        nodes = await asyncio.to_thread(live_nodes)
        engine, options = assignment.model.engine, assignment.engine.given_options
        size = ReplicaSize.of(cluster, engine, options, [node.resources for node in nodes])
        room = sum(size.fit(node.resources) for node in nodes)
        sizes = count(len(nodes), "node"), count(room, "replica")
        log.info("The Ray cluster has %s, with room for %s of %s.", *sizes, size)
        expected = max(1, min(cluster.replicas or room, sum(bool(chunk.to_ask) for chunk in self._plan.chunks)))
        fixed = cluster.replicas
        # A limit holds for the whole job, so under one the number of replicas is fixed and each gets its share.
        if rates := {name: rate for name in _RATES if (rate := getattr(assignment.settings, name))}:
            log.info("%s, each with an equal share of %s.", count(expected, "replica"), " and ".join(rates))
            shares: dict[str, Any] = {name: rate / expected for name, rate in rates.items()}
            assignment, fixed = replace(assignment, settings=replace(assignment.settings, **shares)), expected
        await self._chunks.open(folder, expected)
        self._stack.callback(self._chunks.queue.shutdown, force=True)
        setup = await self._enter(replica_setup(assignment, replace(self._plan, canary=self._chunks.canary), folder))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._chunks.fill())
            group.create_task(self._pool.run(setup, size, nodes, fixed))

    def _take_report(self, report: Report) -> None:
        if report.failures:
            self._assignment.failures.add(report.failures)
        progress = self.progress
        for name, number in report.counts.items():
            setattr(progress, name, getattr(progress, name) + number)
        # What a dead replica had done but not stored is done, and counted, again.
        progress.failed = min(progress.failed, progress.total)
        progress.answered = min(progress.answered, progress.total - progress.failed)
        self._chunks.note(report.held, report.finished)

    async def _unless_stopped(self, work: Awaitable[T]) -> T:
        waiting = asyncio.ensure_future(work)
        try:
            await asyncio.wait([waiting, self._running], return_when=asyncio.FIRST_COMPLETED)
            if self._running.done() and (error := self._running.exception()):
                raise first_cause(error)
            return await waiting
        finally:
            waiting.cancel()

    async def _enter(self, manager: AbstractContextManager[T]) -> T:
        """On a thread that `__aexit__` waits for, so that nothing is entered after it has left the others."""
        return await asyncio.wrap_future(self._thread.submit(copy_context().run, self._stack.enter_context, manager))
