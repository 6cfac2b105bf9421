"""What a run shows in the Prefect UI. It is sent from a thread, so it neither slows the run nor can fail it."""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from hashlib import sha256
from uuid import UUID

from prefect import get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext

from rowmill._util.secrets import redact
from rowmill.executors import Progress
from rowmill.pipeline.run import Run

log = logging.getLogger(__name__)

# Bursts of writes lock the server's SQLite database.
_PROGRESS_SECONDS = 2
_LOG_SECONDS = 30


class RunPage:
    def __init__(self, context: FlowRunContext, run: Run) -> None:
        assert context.flow_run is not None
        self._client, self._flow_run = get_client(sync_client=True), context.flow_run
        self.key = _key(run)
        self._waiting: queue.SimpleQueue[tuple[str, Callable[[], object]] | None] = queue.SimpleQueue()
        self._bar: UUID | None = None
        self._next_progress = self._logged_at = 0.0
        self._thread = threading.Thread(target=copy_context().run, args=(self._work,), name="rowmill-page", daemon=True)
        self._thread.start()

    def later(self, what: str, send: Callable[[], object]) -> None:
        self._waiting.put((what, send))

    def close(self, seconds: float) -> None:
        """Waits this long at most for what has not been sent."""
        self._waiting.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            log.warning("Gave up waiting for the report and the run's summary after %g s.", seconds)

    def rename(self, name: str) -> None:
        self._flow_run.name = name
        self.later("The run's name", lambda: self._client.set_flow_run_name(self._flow_run.id, name))

    def show(self, progress: Progress) -> None:
        if not progress.total or (time.monotonic() < self._next_progress and not progress.finished):
            return
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        if progress.finished or self._waiting.empty():
            words = "Starting the engine" if progress.started is None else progress.describe()
            percent = round(100 * progress.done / progress.total, 1)
            self.later("The progress bar", lambda: self._draw(percent, words))
        # The log is what the UI keeps up to date without a reload. Its lines thin out as the hours go by.
        elapsed = time.monotonic() - (progress.started or time.monotonic())
        if elapsed - self._logged_at >= max(_LOG_SECONDS, min(elapsed / 10, 600)):
            self._logged_at = elapsed
            get_run_logger().info("%s", progress.describe())

    def add_summary(self, description: str, markdown: str) -> None:
        """Blocks. An output's summaries share a key, so the UI lists them as its history."""
        artifact = ArtifactCreate(
            type="markdown", key=self.key, description=description, data=markdown, flow_run_id=self._flow_run.id
        )
        self._client.create_artifact(artifact)

    def _draw(self, percent: float, words: str) -> None:
        if self._bar is None:
            bar = ArtifactCreate(type="progress", description=words, data=percent, flow_run_id=self._flow_run.id)
            self._bar = self._client.create_artifact(bar).id
        else:
            self._client.update_artifact(self._bar, ArtifactUpdate(description=words, data=percent))

    def _work(self) -> None:
        warned = set()
        while item := self._waiting.get():
            what, send = item
            try:
                send()
            except Exception as error:
                if what not in warned:
                    log.warning("%s could not be saved: %s", what, redact(str(error)))
                    log.debug("It failed here.", exc_info=True)
                warned.add(what)


def _key(run: Run) -> str:
    """The same for all dates of an output. Prefect allows only lower-case letters, digits and dashes."""
    words = re.findall("[a-z0-9]+", run.lineage.rpartition("/")[2].lower()[:40])
    digest = sha256(f"{run.targets.store.url} {run.lineage}".encode(errors="replace")).hexdigest()
    return "-".join([*words, digest[:6]])
