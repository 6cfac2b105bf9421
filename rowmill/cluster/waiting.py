"""What the user is told while a stage's tasks are on the cluster, and when to give up on it."""

import logging

from rowmill._util.humanize import count, duration
from rowmill.errors import EngineDown

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class Waiting:
    def __init__(self, tasks: int, patience: float) -> None:
        """`patience` is how many seconds to wait while the cluster has no CPU at all."""
        self._tasks, self._patience = tasks, patience
        self._last_line = 0.0
        self._without_cpus_since: float | None = None

    def note(self, seconds: float, done: int, cpus: float) -> None:
        """`seconds` are since the tasks were sent. Raises EngineDown."""
        if cpus:
            self._without_cpus_since = None
            if seconds - self._last_line >= _SECONDS_BETWEEN_LINES:
                log.info(
                    "On the Ray cluster: %d of %s done in %s.", done, count(self._tasks, "task"), duration(seconds)
                )
                self._last_line = seconds
        elif self._without_cpus_since is None:
            log.warning("Waiting for a Ray node with a CPU, for up to %s.", duration(self._patience))
            self._without_cpus_since = seconds
        elif seconds - self._without_cpus_since > self._patience:
            raise EngineDown(
                f"For cluster.placement_timeout ({duration(self._patience)}), the Ray cluster had no node with a "
                "CPU. Add one, then run again: stored answers are kept."
            )
