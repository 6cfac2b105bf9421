"""The driver's end of one replica's actor."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import ray

from rowmill._util.secrets import redact
from rowmill.errors import BadJob
from rowmill.executors.ray.relay import replay
from rowmill.executors.ray.replica import Replica, ReplicaLost, Report
from rowmill.executors.ray.sizing import ReplicaSize

log = logging.getLogger(__name__)

_STOP_SECONDS = 60
_NODE_ID = "ray.io/node-id"


class ReplicaHandle:
    def __init__(
        self, number: int, size: ReplicaSize, excluded_nodes: Collection[str], on_report: Callable[[Report], None]
    ) -> None:
        self.name = f"Replica {number}"
        self.node_id = self.address = ""
        """Empty until Ray has placed it."""
        self.held: dict[str, float | None] = {}
        self.finished = 0
        self._on_report = on_report
        options = size.actor_options() | {"max_restarts": -1}
        if size.one_a_node:
            options["scheduling_strategy"] = "SPREAD"
        if excluded_nodes:
            options["label_selector"] = {_NODE_ID: f"!in({','.join(excluded_nodes)})"}
        self._actor = ray.remote(Replica).options(**options).remote()

    async def place(self) -> None:
        """Returns once Ray has started the actor, or started it again."""
        self.node_id, self.address, self.held, self.finished = "", "", {}, 0
        try:
            self.node_id, self.address = await self._actor.locate.options(max_task_retries=-1).remote()
        except ray.exceptions.RayError as error:
            raise _unfit("cluster: Ray cannot start a replica", error) from None

    async def run(self, step: str, *args: object) -> None:
        """Takes in its reports until the step has ended. Raises what the step raised, or ReplicaLost."""
        try:
            async for reference in self._actor.run.remote(step, *args):
                if error := self._take(await reference):
                    raise error
        except ray.exceptions.RayTaskError as error:
            raise _unfit("It cannot take the driver's call", error) from None
        except ray.exceptions.RayError as error:
            log.debug("%s: %s", self.name, redact(str(error)))
            memory = isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error)
            raise ReplicaLost("its node ran out of memory" if memory else "its process or its node died") from None

    def release(self) -> None:
        ray.kill(self._actor)

    def _take(self, report: Report) -> Exception | None:
        replay(report.lines, f"{self.name}: ")
        self.held, self.finished = report.held, self.finished + len(report.finished)
        self._on_report(report)
        return report.error


def stop_all(handles: Sequence[ReplicaHandle]) -> None:
    """Has each store what has arrived and stop its engine. It blocks, as a cancelled task cannot await."""
    try:
        stops = {handle._actor.stop.remote(): handle for handle in handles if handle.node_id}
        stopped, late = ray.wait(list(stops), num_returns=len(stops), timeout=_STOP_SECONDS) if stops else ([], [])
        for stop in stopped:
            with suppress(ray.exceptions.RayError):
                if error := stops[stop]._take(ray.get(stop)):
                    log.warning("%s could not store its last answers: %s", stops[stop].name, error)
        for stop in late:
            log.warning("%s did not stop in time, so its last answers are not stored.", stops[stop].name)
    finally:
        for handle in handles:
            handle.release()


def _unfit(what: str, error: Exception) -> BadJob:
    cause = redact(str(error).strip().splitlines()[-1])
    return BadJob(f"{what}: {cause}\nInstall the same Python, Ray and Rowmill on every node.")
