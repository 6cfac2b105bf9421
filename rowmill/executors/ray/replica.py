"""The actor: an ordinary executor and its engine on a node of the cluster, fed from a Ray queue."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow.parquet as pq
import ray
from ray.util.queue import Empty, Queue

from rowmill._util.scratch import scratch_folder
from rowmill.errors import BadJob
from rowmill.executors.base import Assignment
from rowmill.executors.online.executor import OnlineExecutor
from rowmill.executors.ray.chunk_files import fetch_chunk
from rowmill.executors.ray.chunk_queue import Attempt, Work
from rowmill.executors.ray.relay import LogCollector, LogLine, portable
from rowmill.executors.ray.replica_setup import PackedSetup
from rowmill.plan import Chunk
from rowmill.store.model_cache import Damaged, ModelCache
from rowmill.types import Failure

_COUNTS = ("answered", "failed", "retries", "prompt_tokens", "completion_tokens")
_REPORT_SECONDS = 0.25


class ReplicaLost(Exception):
    """Its process is gone, or out of touch."""


class Report(NamedTuple):
    held: dict[str, float | None]
    """The chunks that it has taken and not finished, each with the time at which it began to ask, if it has."""
    finished: list[str]
    """This and the rest are since the last report."""
    counts: Counter[str]
    failures: list[tuple[bytes, Failure]]
    lines: list[LogLine]
    error: Exception | None


class Replica:
    """The driver takes it through the steps `join`, `start`, `canary`, `work` and `close`."""

    def __init__(self) -> None:
        self._log = LogCollector()
        self._stack = AsyncExitStack()
        self._step: asyncio.Task[None] | None = None
        self._assignment: Assignment
        self._executor: OnlineExecutor
        self._has_joined = False
        self._canary: Chunk | None = None
        self._held: dict[str, float | None] = {}
        self._finished: list[str] = []
        self._changed = asyncio.Event()
        self._reported: Counter[str] = Counter()

    async def locate(self) -> tuple[str, str]:
        """Its node's id and address."""
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    async def run(self, step: str, *args: object) -> AsyncIterator[Report]:
        """Reports until the step has ended."""
        if step == "join":  # The driver also begins anew when it only lost touch, and has given the chunks to others.
            await self.stop()
        elif not self._has_joined:
            yield self._report(ReplicaLost("its process was replaced"))
            return
        task = self._step = asyncio.create_task(getattr(self, step)(*args))
        task.add_done_callback(lambda _: self._changed.set())
        while not task.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _REPORT_SECONDS)
            self._changed.clear()
            yield self._report()
        if not task.cancelled():
            yield self._report(portable(error) if (error := task.exception()) else None)

    async def stop(self) -> Report:
        """Ends any step, stores what has arrived and stops the engine."""
        try:
            if self._step:
                self._step.cancel()
                await asyncio.wait([self._step])
            await self._stack.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)
        except Exception as error:
            return self._report(portable(error))
        return self._report()

    async def join(self, packed: PackedSetup, writer: str) -> None:
        """`writer` goes into the names of the files that it adds to the store."""
        self._has_joined, self._canary, self._held, self._reported = False, None, {}, Counter()
        setup = await asyncio.to_thread(packed.unpack)
        try:
            scratch = self._stack.enter_context(scratch_folder(setup.assignment.settings.scratch))
        except OSError as error:
            raise BadJob(f"scratch: {error}. Set scratch to a path that each node can write on its own disk.") from None
        assignment, plan = await asyncio.to_thread(setup.on_this_node, scratch)
        cache = ModelCache(assignment.cache.folder, assignment.cache.server_id, writer)
        self._assignment = replace(assignment, cache=cache)
        self._executor = await self._stack.enter_async_context(OnlineExecutor(self._assignment, plan, lambda _: None))
        self._has_joined = True

    async def start(self) -> None:
        await self._executor.start()

    async def canary(self, chunk: Chunk) -> None:
        """Ends with its verdict. Its other requests stay in flight."""
        self._canary = await asyncio.to_thread(self._fetch, Work(chunk))
        self._hold({chunk.name: time.time()})
        await self._executor.send_canary(self._canary)

    async def work(self, queue: Queue, fair_share: float) -> None:
        """Takes runs of chunks until the queue is empty and it has finished all that it holds."""
        asking: dict[asyncio.Task[None], int] = {}
        async with asyncio.TaskGroup() as group:
            if canary := self._canary:
                asking[group.create_task(self._finish(canary, self._executor.finish_canary()))] = 0
                self._canary = None
            while True:
                asking = {task: rows for task, rows in asking.items() if not task.done()}
                # vLLM takes thousands of requests at once, so the first replica to load could take all of a small job.
                has_room = len(asking) < 2 or sum(asking.values()) < fair_share
                if has_room and (run := await _next_run(queue)):
                    asking |= await self._hand_over(run, group)
                elif asking:
                    await asyncio.wait(asking, timeout=_REPORT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                else:
                    return

    async def close(self) -> None:
        await self._stack.aclose()

    async def _hand_over(self, run: list[Work], group: asyncio.TaskGroup) -> dict[asyncio.Task[None], int]:
        """Each chunk begins when the last request of the one before it is in flight."""
        self._hold(dict.fromkeys(work.chunk.name for work in run))
        asking = {}
        for fetching in [group.create_task(asyncio.to_thread(self._fetch, work)) for work in run]:
            chunk = await fetching
            self._hold({chunk.name: time.time()})
            asking[group.create_task(self._finish(chunk, self._executor.ask(chunk)))] = chunk.to_ask
            if chunk.to_ask:
                await self._executor.handed_over(chunk)
        return asking

    def _hold(self, chunks: dict[str, float | None]) -> None:
        """The driver hears at once, since it must know what to give to others if this replica dies."""
        self._held |= chunks
        self._changed.set()

    async def _finish(self, chunk: Chunk, asking: Awaitable[None]) -> None:
        await asking
        chunk.path.unlink()
        self._held.pop(chunk.name, None)
        self._finished.append(chunk.name)

    def _fetch(self, work: Work) -> Chunk:
        chunk = fetch_chunk(work.chunk, self._assignment.cache.store_root, self._assignment.scratch)
        return chunk.without(self._stored_by(work.attempts)) if work.attempts else chunk

    def _stored_by(self, attempts: tuple[Attempt, ...]) -> Iterator[pq.ParquetFile]:
        cache = self._assignment.cache
        for attempt in attempts:
            for name in cache.files_by(attempt.writer, since=attempt.began):
                with suppress(FileNotFoundError, Damaged):
                    yield cache.read(name)

    def _report(self, error: Exception | None = None) -> Report:
        finished, self._finished = self._finished, []
        counts, failures = self._reported, []
        if self._has_joined:
            counts = Counter({name: getattr(self._executor.progress, name) for name in _COUNTS})
            failures = self._assignment.failures.take()
        fresh, self._reported = counts - self._reported, counts
        return Report(dict(self._held), finished, fresh, failures, self._log.take(), error)


async def _next_run(queue: Queue) -> list[Work] | None:
    # Never a blocking `get`: it would outlive a replica that dies, and swallow the chunks that it leaves.
    try:
        return await queue.get_async(block=False)
    except Empty:
        return None
