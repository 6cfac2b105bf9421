"""Runs tasks on a Ray cluster. Ray places them, and runs them again when their process or their node dies."""

import logging
import pickle
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import duckdb
import ray

from rowmill._util.files import Location
from rowmill.cluster.waiting import Waiting
from rowmill.cluster.workers import Workers, run_task
from rowmill.errors import BadJob, EngineDown, StorageError
from rowmill.executors.ray import pickling
from rowmill.executors.ray.relay import LogCollector, LogLine, portable, replay
from rowmill.executors.ray.worker_context import WorkerContext

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

MOST_DEATHS = 5
_LOOK_SECONDS = 1.0
# A shard is a dozen files and a task in each stage, so there are only enough of them to keep the cluster busy.
_SHARDS_FOR_A_CPU, _MOST_SHARDS = 2, 256


class _Setting(NamedTuple):
    """What is the same for all of a run's tasks."""

    context: WorkerContext
    pickled_folder: bytes
    scratch_parent: str | None


class _Outcome(NamedTuple):
    result: bytes | Exception
    lines: list[LogLine]
    node: str


class RayWorkers(Workers):
    """A task that a node lacks something for, such as a package or access to the input, is done here instead."""

    def __init__(
        self, folder: Location, scratch: Path, context: WorkerContext, scratch_parent: str | None, patience: float
    ) -> None:
        """`patience` is how many seconds to wait while the cluster has no CPU at all."""
        super().__init__(folder, scratch)
        self._setting = _Setting(context, pickle.dumps(folder), scratch_parent)
        self._patience = patience
        self._has_warned = False

    def most_shards(self) -> int:
        return min(_MOST_SHARDS, max(super().most_shards(), _SHARDS_FOR_A_CPU * int(_cpus())))

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        pickled, pickled_items = pickling.dumps(function, self.dumps), [self.dumps(item) for item in items]
        task = ray.remote(_task).options(name="rowmill stage", num_cpus=1, max_retries=MOST_DEATHS - 1)
        shared = ray.put(pickled) if items else None
        calls = [task.remote(self._setting, shared, item) for item in pickled_items]
        began, waiting, results = time.monotonic(), Waiting(len(calls), self._patience), []
        try:
            for call, item in zip(calls, items, strict=True):
                while not ray.wait([call], timeout=_LOOK_SECONDS)[0]:
                    waiting.note(time.monotonic() - began, len(calls) - len(_unfinished(calls)), _cpus())
                results.append(self._result(_outcome(call), function, item))
            return results
        except BaseException:
            for call in _unfinished(calls):  # Cancelling one that has just finished can make Ray abort this process.
                ray.cancel(call, force=True)
            raise

    def _result(self, outcome: _Outcome, function: Callable[[T], R], item: T) -> R:
        if isinstance(outcome.result, BadJob | StorageError):
            result = super().map(function, [item])[0]  # If the fault is not the node's, this raises it again.
            if not self._has_warned:
                node = f"The Ray node {outcome.node}" if outcome.node else "A Ray node"
                log.warning("%s could not do its part, so this machine did: %s", node, outcome.result)
                self._has_warned = True
            return result
        replay(outcome.lines)
        if isinstance(outcome.result, Exception):
            raise outcome.result
        return self.loads(outcome.result)


def _unfinished(calls: list[Any]) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=0)[1] if calls else []


def _outcome(call: Any) -> _Outcome:
    try:
        return _Outcome(*ray.get(call))
    except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:  # Not even Rowmill loads.
        cause = str(portable(error)).strip().splitlines()[-1]
        return _Outcome(BadJob(f"{cause}. Install the same Python, Ray and Rowmill on every node."), [], "")
    except ray.exceptions.RayError as error:
        log.debug("%s", portable(error))
        raise EngineDown(
            f"A task's process or node died {MOST_DEATHS} times ({type(error).__name__}). Look at the nodes' "
            "memory and at Ray's logs there, then run again: stored answers are kept."
        ) from None


def _cpus() -> float:
    return ray.cluster_resources().get("CPU", 0)


def _task(setting: _Setting, function: bytes, item: bytes) -> _Outcome:
    lines = LogCollector()
    result: bytes | Exception
    try:
        setting.context.adopt()
        folder = pickle.loads(setting.pickled_folder)
        if not folder.list():
            raise BadJob(f"store: it does not see the driver's {folder.parent.parent.url}.")
        result = run_task(folder, setting.scratch_parent, function, item)
    except (OSError, duckdb.IOException) as error:
        result = portable(StorageError(f"scratch: {error}"))
    except ImportError as error:
        result = portable(BadJob(f"{error}. Install the same packages on every node."))
    except Exception as error:
        result = portable(error)
    return _Outcome(result, lines.take(), ray.util.get_node_ip_address())
