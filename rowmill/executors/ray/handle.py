"""The driver's end of one replica: its actor, the chunks that it holds, and its status."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import ray

from rowmill._util.secrets import redact
from rowmill.errors import BadJob, RowmillError
from rowmill.executors import Progress
from rowmill.executors.ray.backlog import Work
from rowmill.executors.ray.connection import Node
from rowmill.executors.ray.replica import Replica, ReplicaStatus, Restarted, inspect_node
from rowmill.executors.ray.sizing import ReplicaSize
from rowmill.executors.ray.worker_context import WorkerContext

log = logging.getLogger(__name__)

_NODE_ID = "ray.io/node-id"
_STOP_SECONDS = 60
# Every chunk that a replica holds is two open calls, and `stop` must never wait behind them.
_MOST_CALLS = 1_000_000


class ReplicaLost(Exception):
    """The replica's process or node is gone, or out of reach."""


class ReplicaHandle:
    def __init__(self, number: int, size: ReplicaSize, excluded_nodes: Collection[str], progress: Progress) -> None:
        self.name = f"Replica {number}"
        self.node_id = self.address = ""
        """Empty until Ray has placed it."""
        self.ready = False
        self.assigned: set[Work] = set()
        self.unsent = 0
        """How many of those have requests that are not in flight yet."""
        self.finished = 0
        self.last: int | None = None
        self.canary: Work | None = None
        """The canary, whose other requests stay in flight after its verdict."""
        self._progress = progress
        options = size.actor_options() | {"max_restarts": -1, "max_concurrency": _MOST_CALLS}
        if size.one_a_node:
            options["scheduling_strategy"] = "SPREAD"
        if excluded_nodes:
            options["label_selector"] = {_NODE_ID: f"!in({','.join(excluded_nodes)})"}
        self._actor = ray.remote(Replica).options(**options).remote()

    async def place(self) -> None:
        """Returns once Ray has started the actor, or started it again."""
        self.node_id = self.address = ""
        try:
            self.node_id, self.address = await self._actor.locate.options(max_task_retries=-1).remote()
        except ray.exceptions.RayError as error:
            raise BadJob(
                f"cluster: Ray cannot start a replica: {_last_line(error)}\n"
                "Install the same Python, Ray and Rowmill on every node."
            ) from None

    async def call(self, method: str, *args: object) -> None:
        """Raises what the replica's executor raised, or ReplicaLost."""
        error = await self._reply(method, *args)
        if isinstance(error, Restarted):
            raise ReplicaLost("its process was replaced")
        if error:
            raise error

    async def keep_polling(self) -> None:
        """Runs until it is cancelled, or raises ReplicaLost."""
        while True:
            # The reply counts even when this is cancelled, or its counts would be lost.
            await asyncio.shield(self._start_polling())

    def _start_polling(self) -> "asyncio.Task[None]":
        self._polling = asyncio.create_task(self.poll())
        self._polling.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._polling

    async def poll(self, wait: bool = True) -> None:
        self._take(await self._reply("status", wait))

    async def poll_last(self) -> None:
        await asyncio.wait([self._polling])
        await self.poll(wait=False)

    def release(self) -> None:
        ray.kill(self._actor)

    async def _reply(self, method: str, *args: object) -> Any:
        try:
            return await getattr(self._actor, method).remote(*args)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            log.debug("%s: %s", self.name, redact(str(error)))
            memory = isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error)
            raise ReplicaLost("its node ran out of memory" if memory else "its process or its node died") from None

    def _take(self, status: ReplicaStatus) -> None:
        for name, number in status.counts.items():
            setattr(self._progress, name, getattr(self._progress, name) + number)
        # What a dead replica had answered but not stored is answered, and counted, again.
        self._progress.answered = min(self._progress.answered, max(0, self._progress.total - self._progress.failed))
        for logger, level, text in status.lines:
            logging.getLogger(logger).log(level, "%s: %s", self.name, text)


def stop_all(handles: Sequence[ReplicaHandle]) -> None:
    """Has each store what has arrived and stop its engine. It blocks, as a cancelled task cannot await."""
    try:
        stops = {handle._actor.stop.remote(False): handle for handle in handles if handle.node_id}
        stopped, late = ray.wait(list(stops), num_returns=len(stops), timeout=_STOP_SECONDS) if stops else ([], [])
        for stop in stopped:
            with suppress(ray.exceptions.RayError):
                if error := ray.get(stop):
                    log.warning("%s could not store its last answers: %s", stops[stop].name, error)
                stops[stop]._take(ray.get(stops[stop]._actor.status.remote(False), timeout=5))
        for stop in late:
            log.warning("%s did not stop in time, so its last answers are not stored.", stops[stop].name)
    finally:
        for handle in handles:
            handle.release()


async def inspect(nodes: Sequence[Node], context: WorkerContext) -> None:
    """Raises BadJob unless a replica could work on each of the nodes. One that dies meanwhile is no obstacle."""
    inspection = ray.remote(inspect_node)

    async def one(node: Node) -> None:
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
        try:
            error = await inspection.options(num_cpus=0, max_retries=0, scheduling_strategy=here).remote(context)
        except ray.exceptions.RayTaskError as failure:
            error = BadJob(f"{_last_line(failure)}. Install the same Python, Ray and Rowmill on every node.")
        except ray.exceptions.RayError:
            return
        if error:
            raise refusal(node.address, error)

    async with asyncio.TaskGroup() as group:
        for node in nodes:
            group.create_task(one(node))


def refusal(address: str, error: Exception) -> Exception:
    if not isinstance(error, RowmillError):
        return error
    return type(error)(f"The Ray node {address} cannot work on this job. {error}")


def _last_line(error: Exception) -> str:
    return redact(str(error).strip().splitlines()[-1])
