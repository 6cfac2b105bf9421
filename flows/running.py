"""What stands around a flow's stages: the date, secrets, the scratch folder, and what people see of the run."""

import logging
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from prefect.blocks.system import Secret
from prefect.context import FlowRunContext

from rowmill import validation
from rowmill._util import secrets
from rowmill._util.scratch import scratch_folder
from rowmill.errors import BadJob
from rowmill.executors import ray as cluster
from rowmill.executors import watching
from rowmill.flows import ending, scheduling
from rowmill.flows.logs import logging_to_prefect
from rowmill.flows.run_page import RunPage
from rowmill.job import Job
from rowmill.job.dates import has_date
from rowmill.job.split import check_settings
from rowmill.output.targets import Targets
from rowmill.pipeline.manifest import Record
from rowmill.pipeline.run import Run
from rowmill.report import REPORT
from rowmill.tasks.stage import hiding_secrets

log = logging.getLogger(__name__)

_WAIT_SECONDS = 90
_WAIT_SECONDS_AFTER_FAILURE = 15
_WAIT_SECONDS_WHEN_STOPPED = 2


@contextmanager
def running(job: Job, *, fresh: bool = False, day: date | None = None, **options: Any) -> Iterator[Run]:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    validation.preload(check_settings(job))
    with hiding_secrets(), logging_to_prefect(), scratch_folder(job.scratch) as scratch:
        run = _prepare(context, job, scratch, fresh, day, options)
        page, flow_run = RunPage(context, run), context.flow_run
        # The name that it came with stays at the end: a person may have chosen it, and it tells two runs apart.
        page.rename(f"{_name(job, run)} · {flow_run.name.rpartition(' · ')[2]}")
        report = run.targets.beside(REPORT).url
        Record(run).begin(flow_run={"id": str(flow_run.id), "name": flow_run.name}, report=report)
        log.info("%s", run.describe())
        try:
            with watching(page.show):
                yield run
        except BaseException as error:
            seconds = _WAIT_SECONDS_AFTER_FAILURE if isinstance(error, Exception) else _WAIT_SECONDS_WHEN_STOPPED
            _end(run, page, error, seconds)
            raise
        _end(run, page, None, _WAIT_SECONDS)


def _prepare(
    context: FlowRunContext, job: Job, scratch: Path, fresh: bool, day: date | None, options: dict[str, Any]
) -> Run:
    _load_secret_blocks(job)
    when = scheduling.scheduled_time(context, day) if has_date(job) else None
    if day and not when:
        raise BadJob("date: neither input nor output has {date} in it. Put it in, or leave date empty.")
    fresh = fresh and not scheduling.fresh_has_begun(context)
    run = Run.prepare(job, scratch, fresh=fresh, when=when, **options)
    if fresh:
        scheduling.note_fresh_begun(context)
    cluster.check_job(run)
    return run


def _end(run: Run, page: RunPage, error: BaseException | None, seconds: float) -> None:
    ending.announce(run, page, error)
    page.close(seconds)


def _name(job: Job, run: Run) -> str:
    """As in `reviews.csv → 2027-01-31/labelled.parquet`: a dated path is shown from its date on."""

    def short(written: str, path: str) -> str:
        fixed = written.partition("{date")[0].rpartition("/")[0] if "{date" in written else None
        tail = posixpath.basename(path.rstrip("/")) if fixed is None else path.removeprefix(fixed).strip("/")
        return secrets.redact(tail).partition("?")[0][-60:]

    output = short(job.output, run.job.output) if job.output and run.job.output else Targets.of(run.job).output.name
    sample = f" (first {run.limit:,})" if run.limit else ""
    return f"{short(job.input, run.job.input)} → {output}{sample}".encode(errors="replace").decode()


def _load_secret_blocks(job: Job) -> None:
    names = secrets.block_names(job.storage_options) | secrets.block_names(job.engine_options)
    for name in names | ({job.api_key_block} if job.api_key_block else set()):
        try:
            block: Any = Secret.load(name, _sync=True)  # type: ignore[call-arg]
        except ValueError as error:
            raise BadJob(f"There is no Prefect Secret block {name}. Create it under Blocks in the UI.") from error
        secrets.blocks[name] = str(block.get())
        secrets.remember(secrets.blocks[name].strip())
