"""Keeps as many replicas as there is room and work for, and keeps each of them fed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from rowmill._util.event_loop import first_cause
from rowmill._util.humanize import count
from rowmill.errors import BadJob, EngineDown
from rowmill.executors import Progress
from rowmill.executors.ray.backlog import Backlog, Work
from rowmill.executors.ray.handle import ReplicaHandle, ReplicaLost, refusal
from rowmill.executors.ray.sizing import ReplicaSize
from rowmill.executors.ray.worker_context import WorkerContext
from rowmill.plan import Chunk

log = logging.getLogger(__name__)

MOST_DEATHS = 5
"""Of one replica in a row, with nothing stored in between."""


class ReplicaPool:
    def __init__(
        self,
        works: Sequence[Work],
        canary: Work | None,
        progress: Progress,
        remainders: Callable[[list[Chunk]], Awaitable[list[Chunk]]],
    ) -> None:
        self._backlog = Backlog(works)
        self._canary = canary
        """While it waits for a replica."""
        self._canary_passed = canary is None
        self._progress = progress
        self._remainders = remainders
        self._began = time.monotonic()
        self._changed = asyncio.Event()
        self._created = 0
        self.handles: dict[ReplicaHandle, asyncio.Task[None]] = {}
        self.due: list[Work] = []
        """Taken by a replica, which waits for its task to ask."""
        self.excluded_nodes: set[str] = set()
        self.most_ready = self.deaths = 0

    @property
    def finished(self) -> bool:
        return not (self._backlog or self._canary or self.handles)

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def resize(self, most: int, size: ReplicaSize, context: WorkerContext, group: asyncio.TaskGroup) -> None:
        """Asks Ray for more replicas, or lets go of those that would be ready only when all is taken."""
        waiting = len(self._backlog) or int(bool(self._canary))
        for _ in range(min(most - len(self.handles), waiting - sum(not one.ready for one in self.handles))):
            self._created += 1
            handle = ReplicaHandle(self._created, size, self.excluded_nodes, self._progress)
            self.handles[handle] = group.create_task(self._supervise(handle, context))
        if not waiting:
            for handle in [one for one in self.handles if not (one.ready or one.assigned or one.canary)]:
                self.handles[handle].cancel()
                self._remove(handle)

    async def _supervise(self, handle: ReplicaHandle, context: WorkerContext) -> None:
        """One actor through all of its lives."""
        deaths = 0
        while True:
            await handle.place()
            finished_before = handle.finished
            try:
                if await self._join(handle, context):
                    await self._serve(handle)
                break
            except ReplicaLost as lost:
                cause = f"{handle.name} on {handle.address} is lost: {lost}"
            handle.ready, handle.last, handle.unsent = False, None, 0
            stored, left = await self._take_back(handle)
            deaths = 1 if stored or handle.finished > finished_before else deaths + 1
            self.deaths += 1
            if deaths >= MOST_DEATHS:
                raise EngineDown(
                    f"{cause}, {deaths} times in a row with nothing stored in between. Look at the node's memory and "
                    "at Ray's logs there, then run again: stored answers are kept."
                )
            log.warning("%s. It leaves %s to ask again, and Ray restarts it.", cause, count(left, "request"))
        self._remove(handle)

    async def _join(self, handle: ReplicaHandle, context: WorkerContext) -> bool:
        """A node that joins late and cannot work is left out, unless no other is working."""
        try:
            await handle.call("join", context)
        except BadJob as error:
            if not any(other.node_id not in ("", handle.node_id, *self.excluded_nodes) for other in self.handles):
                raise refusal(handle.address, error) from None
            if handle.node_id not in self.excluded_nodes:
                log.warning("%s The run goes on without it.", refusal(handle.address, error))
            self.excluded_nodes.add(handle.node_id)
            return False
        return True

    async def _serve(self, handle: ReplicaHandle) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                polling = group.create_task(handle.keep_polling())
                await handle.call("start")
                await handle.poll(wait=False)
                self._note_ready(handle)
                await self._feed(handle, group)
                await handle.call("stop", True)
                handle.canary = None
                polling.cancel()
        except ExceptionGroup as errors:
            raise first_cause(errors.split(ReplicaLost)[1] or errors) from None
        await handle.poll_last()

    def _note_ready(self, handle: ReplicaHandle) -> None:
        handle.ready = True
        ready = sum(other.ready for other in self.handles)
        self.most_ready = max(self.most_ready, ready)
        if self._progress.started is None:
            self._progress.started = time.monotonic()
            self._progress.engine_start_seconds = self._progress.started - self._began
        log.info("%s takes work on %s; %s in all.", handle.name, handle.address, count(ready, "replica"))

    async def _feed(self, handle: ReplicaHandle, group: asyncio.TaskGroup) -> None:
        """Returns when it holds nothing and nothing waits."""
        while True:
            await self.until(lambda: self._canary or self._has_room(handle) or not (self._backlog or handle.assigned))
            if canary := self._canary:
                handle.canary, self._canary = canary, None
                await canary.asked.wait()
                await handle.call("canary", canary.chunk)
                canary.done = self._canary_passed = True
            elif self._backlog:
                work = self._backlog.take(handle.last, [other.last for other in self.handles if other is not handle])
                handle.assigned.add(work)
                handle.last, handle.unsent = work.position, handle.unsent + 1
                if not work.announced:
                    work.announced = True
                    self.due.append(work)
                group.create_task(self._run_chunk(handle, work))
            else:
                return
            self.notify()

    def _has_room(self, handle: ReplicaHandle) -> bool:
        if not (self._canary_passed and self._backlog):
            return False
        placed = sum(bool(other.node_id) for other in self.handles)
        # One chunk waits at the replica, to hide the round trip. Near the end it would only keep work from others.
        if handle.unsent > (len(self._backlog) > placed):
            return False
        # vLLM takes thousands of requests at once, so the first replica to load could take all of a small job.
        assigned = {other: sum(work.rows for work in other.assigned) for other in self.handles}
        return len(handle.assigned) < 2 or assigned[handle] * placed < self._backlog.rows + sum(assigned.values())

    async def _run_chunk(self, handle: ReplicaHandle, work: Work) -> None:
        await work.asked.wait()
        async with asyncio.TaskGroup() as group:
            asking = group.create_task(handle.call("ask", work.chunk))
            await handle.call("handed_over", work.chunk)
            handle.unsent -= 1
            self.notify()
            await asking
        handle.assigned.remove(work)
        handle.finished += 1
        work.done = True
        self.notify()

    async def _take_back(self, handle: ReplicaHandle) -> tuple[int, int]:
        """Returns how many of its requests the replica had stored, and how many not."""
        works = list(handle.assigned)
        if handle.canary and handle.canary.done:
            works.append(Work(handle.canary.chunk, handle.canary.position, announced=True, asked=handle.canary.asked))
        chunks = await self._remainders([work.chunk for work in works]) if works else []
        before = sum(work.rows for work in works)
        for work, chunk in zip(works, chunks, strict=True):
            work.chunk, work.done = chunk, not chunk.missing
            if chunk.missing:
                self._backlog.put(work)
        if handle.canary and not handle.canary.done:
            self._canary = handle.canary
        handle.assigned, handle.canary = set(), None
        self.notify()
        left = sum(work.rows for work in works)
        return before - left, left

    def _remove(self, handle: ReplicaHandle) -> None:
        del self.handles[handle]
        handle.release()
        self.notify()
