"""Asks Ray for as many replicas as there is room and work for, and takes each through its steps."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable

from rowmill._util.humanize import count, duration
from rowmill.errors import BadJob, EngineDown
from rowmill.executors.base import Assignment
from rowmill.executors.progress import Progress
from rowmill.executors.ray.chunk_queue import ChunkQueue
from rowmill.executors.ray.connection import Node, live_nodes
from rowmill.executors.ray.handle import ReplicaHandle, stop_all
from rowmill.executors.ray.replica import ReplicaLost, Report
from rowmill.executors.ray.replica_setup import PackedSetup
from rowmill.executors.ray.sizing import ReplicaSize

log = logging.getLogger(__name__)

MOST_DEATHS = 5
"""Of one replica in a row, with nothing stored in between."""
_LOOK_SECONDS = 1.0
_WARNING_SECONDS = 60.0


class ReplicaPool:
    def __init__(
        self, assignment: Assignment, chunks: ChunkQueue, progress: Progress, on_report: Callable[[Report], None]
    ) -> None:
        self._assignment, self._chunks = assignment, chunks
        self._progress, self._on_report = progress, on_report
        self._began = time.monotonic()
        self._handles: dict[ReplicaHandle, asyncio.Task[None]] = {}
        self._ready: set[ReplicaHandle] = set()
        self._closing: set[ReplicaHandle] = set()
        self._first_nodes: set[str] = set()
        self._excluded_nodes: set[str] = set()
        self._canary_turn = asyncio.Lock()
        self.most_ready = self.deaths = 0

    async def run(self, setup: PackedSetup, size: ReplicaSize, nodes: list[Node], fixed: int | None) -> None:
        """Returns when all chunks are finished. Unless their number is `fixed`, replicas follow the nodes."""
        patience = self._assignment.settings.cluster.placement_timeout
        placed_at, warnings, created = time.monotonic(), 0, 0
        self._first_nodes = {node.id for node in nodes}
        async with asyncio.TaskGroup() as group:
            while self._chunks.unfinished or self._ready or self._closing:
                room = sum(size.fit(node.resources) for node in nodes if node.id not in self._excluded_nodes)
                spoken_for = sum(len(one.held) if one in self._ready else 1 for one in self._handles)
                most = fixed or max(1, room)
                for _ in range(min(most - len(self._handles), len(self._chunks.unfinished) - spoken_for)):
                    created += 1
                    handle = ReplicaHandle(created, size, self._excluded_nodes, self._on_report)
                    self._handles[handle] = group.create_task(self._supervise(handle, setup))
                if any(handle.node_id for handle in self._handles):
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
                await asyncio.wait(self._handles.values(), timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                nodes = await asyncio.to_thread(live_nodes)
            for task in self._handles.values():
                task.cancel()

    def stop(self) -> None:
        stop_all(list(self._handles))

    async def _supervise(self, handle: ReplicaHandle, setup: PackedSetup) -> None:
        """One actor through all of its lives."""
        deaths = 0
        while True:
            await handle.place()
            writer = secrets.token_hex(4)
            try:
                if await self._join(handle, setup, writer):
                    await self._serve(handle)
                break
            except ReplicaLost as lost:
                cause = f"{handle.name} on {handle.address} is lost: {lost}"
            has_stored = bool(await asyncio.to_thread(self._assignment.cache.files_by, writer))
            left = self._chunks.put_back(handle.held, writer, has_stored=has_stored)
            self._ready.discard(handle)
            self._closing.discard(handle)
            self.deaths += 1
            deaths = 1 if has_stored or handle.finished else deaths + 1
            if deaths >= MOST_DEATHS:
                raise EngineDown(
                    f"{cause}, {deaths} times in a row with nothing stored in between. Look at the node's memory and "
                    "at Ray's logs there, then run again: stored answers are kept."
                )
            log.warning("%s. It leaves %s to finish, and Ray restarts it.", cause, count(left, "chunk"))
        del self._handles[handle]
        self._closing.discard(handle)
        handle.release()

    async def _join(self, handle: ReplicaHandle, setup: PackedSetup, writer: str) -> bool:
        """A node that comes into use later and cannot work is left out, unless no other is working."""
        try:
            await handle.run("join", setup, writer)
        except BadJob as error:
            refusal = f"The Ray node {handle.address} cannot work on this job. {error}"
            others = {other.node_id for other in self._handles} - {"", handle.node_id, *self._excluded_nodes}
            if not others or (handle.node_id in self._first_nodes and not self.deaths):
                raise BadJob(refusal) from None
            if handle.node_id not in self._excluded_nodes:
                log.warning("%s The run goes on without it.", refusal)
            self._excluded_nodes.add(handle.node_id)
            return False
        return True

    async def _serve(self, handle: ReplicaHandle) -> None:
        chunks = self._chunks
        await handle.run("start")
        self._note_ready(handle)
        async with self._canary_turn:
            if not chunks.canary_passed.is_set():
                await handle.run("canary", chunks.canary)
                chunks.canary_passed.set()
        while True:
            await handle.run("work", chunks.queue, chunks.fair_share)
            if not await chunks.has_more(is_last=lambda: self._ready == {handle}):
                break
        self._ready.remove(handle)
        self._closing.add(handle)
        await handle.run("close")

    def _note_ready(self, handle: ReplicaHandle) -> None:
        self._ready.add(handle)
        self.most_ready = max(self.most_ready, len(self._ready))
        if self._progress.started is None:
            self._progress.started = time.monotonic()
            self._progress.engine_start_seconds = self._progress.started - self._began
        log.info("%s takes work on %s; %s in all.", handle.name, handle.address, count(len(self._ready), "replica"))
