"""What a run shows in the Prefect UI. It is sent from a thread, so it neither slows the run nor can fail it."""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from hashlib import sha256
from typing import Self
from uuid import UUID

from prefect import get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext

from rowmill._util.humanize import count
from rowmill._util.secrets import redact
from rowmill.executors import Progress
from rowmill.flows.verdicts import announce
from rowmill.output.destination import Destination
from rowmill.pipeline.events import Event, RunEnded, StageFinished
from rowmill.pipeline.recorder import Recorder
from rowmill.pipeline.reporting import seconds_to_wait
from rowmill.report.markdown import steps_markdown, to_markdown
from rowmill.report.steps import steps_shown

log = logging.getLogger(__name__)

# Bursts of writes lock the server's SQLite database.
_PROGRESS_SECONDS = 2
_LOG_SECONDS = 30


class RunPage:
    """Leaving it waits a little for what has not been sent."""

    def __init__(self, context: FlowRunContext, destination: Destination, recorder: Recorder) -> None:
        assert context.flow_run is not None and destination.targets is not None
        self._client, self._flow_run = get_client(sync_client=True), context.flow_run
        self._targets = destination.targets
        self._key = _key(destination)
        self._waiting: queue.SimpleQueue[tuple[str, Callable[[], object]] | None] = queue.SimpleQueue()
        self._bars: dict[str | None, UUID] = {}
        self._steps_table: UUID | None = None
        self._steps_drawn = 0
        self._recorder = recorder
        self._next_progress = self._logged_at = 0.0
        self._thread = threading.Thread(target=copy_context().run, args=(self._work,), name="rowmill-page", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._waiting.put(None)
        self._thread.join(seconds := seconds_to_wait(error))
        if self._thread.is_alive():
            log.warning("Gave up waiting for the run's summary after %g s.", seconds)

    def rename(self, name: str) -> None:
        self._flow_run.name = name
        self._later("The run's name", lambda: self._client.set_flow_run_name(self._flow_run.id, name))

    def show(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._show_progress(event)
        elif isinstance(event, StageFinished) and len(self._recorder.manifest.steps) > self._steps_drawn:
            steps = steps_shown(self._recorder.manifest.to_dict())
            self._next_progress, self._logged_at, self._steps_drawn = 0.0, 0.0, len(self._recorder.manifest.steps)
            if steps:
                self._later("The table of steps", lambda: self._draw_steps(steps_markdown(steps)))
        elif isinstance(event, RunEnded):
            self._later("The run's event", lambda: announce(event, self._targets, self._key))
            self._later("The run's summary", lambda: self._add_summary(event))

    def _later(self, what: str, send: Callable[[], object]) -> None:
        self._waiting.put((what, send))

    def _show_progress(self, progress: Progress) -> None:
        if not progress.total or (time.monotonic() < self._next_progress and not progress.finished):
            return
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        if progress.finished or self._waiting.empty():
            starting = f"{progress.step}: starting the engine" if progress.step else "Starting the engine"
            words = starting if progress.started is None else progress.describe()
            percent = round(100 * progress.done / progress.total, 1)
            self._later("The progress bar", lambda: self._draw(progress.step, percent, words))
        # The log is what the UI keeps up to date without a reload. Its lines thin out as the hours go by.
        elapsed = time.monotonic() - (progress.started or time.monotonic())
        if elapsed - self._logged_at >= max(_LOG_SECONDS, min(elapsed / 10, 600)):
            self._logged_at = elapsed
            get_run_logger().info("%s", progress.describe())

    def _add_summary(self, ended: RunEnded) -> None:
        """An output's summaries share a key, so the UI lists them as its history."""
        report, rows = ended.report, ended.report.manifest.get("rows")
        artifact = ArtifactCreate(
            type="markdown",
            key=self._key,
            description=f"{report.headline}: {count(rows['total'], 'row')}" if rows else report.headline,
            data=to_markdown(report, ended.report_url),
            flow_run_id=self._flow_run.id,
        )
        self._client.create_artifact(artifact)

    def _draw(self, step: str | None, percent: float, words: str) -> None:
        if step not in self._bars:
            bar = ArtifactCreate(type="progress", description=words, data=percent, flow_run_id=self._flow_run.id)
            self._bars[step] = self._client.create_artifact(bar).id
        else:
            self._client.update_artifact(self._bars[step], ArtifactUpdate(description=words, data=percent))

    def _draw_steps(self, table: str) -> None:
        if self._steps_table is None:
            artifact = ArtifactCreate(type="markdown", description="Steps", data=table, flow_run_id=self._flow_run.id)
            self._steps_table = self._client.create_artifact(artifact).id
        else:
            self._client.update_artifact(self._steps_table, ArtifactUpdate(data=table))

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


def _key(destination: Destination) -> str:
    """The same for all dates of an output. Prefect allows only lower-case letters, digits and dashes."""
    words = re.findall("[a-z0-9]+", destination.lineage.rpartition("/")[2].lower()[:40])
    digest = sha256(f"{destination.store.root.url} {destination.lineage}".encode(errors="replace")).hexdigest()
    return "-".join([*words, digest[:6]])
