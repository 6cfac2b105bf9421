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

from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext

from rowmill.infer import Progress
from rowmill.secrets import redact

log = logging.getLogger(__name__)

# Bursts of writes lock the server's SQLite database.
_PROGRESS_SECONDS = 2


class RunPage:
    def __init__(self, context: FlowRunContext) -> None:
        assert context.flow_run is not None
        self._client, self._flow_run = context.client, context.flow_run
        self._waiting: queue.SimpleQueue[tuple[str, Callable[[], object]] | None] = queue.SimpleQueue()
        self._bar: UUID | None = None
        self._next_progress = 0.0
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

    def add_summary(self, output: str, description: str, markdown: str) -> None:
        """Blocks. An output's summaries share a key, so the UI lists them as its history."""
        artifact = ArtifactCreate(
            type="markdown", key=key_of(output), description=description, data=markdown, flow_run_id=self._flow_run.id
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


def key_of(output: str) -> str:
    """Prefect allows only lower-case letters, digits and dashes."""
    words = re.findall("[a-z0-9]+", output.rpartition("/")[2].lower()[:60])
    return "-".join([*words, sha256(output.encode(errors="replace")).hexdigest()[:6]])
