"""What stands around a flow's stages: the date, Secret blocks, and what the Prefect UI shows of the run."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date

from prefect.context import FlowRunContext

from rowmill._util import secrets
from rowmill.errors import BadJob
from rowmill.flows import scheduling
from rowmill.flows.blocks import load_blocks
from rowmill.flows.logs import logging_to_prefect
from rowmill.flows.run_page import RunPage
from rowmill.job.dates import dated, has_date
from rowmill.job.job import Job
from rowmill.job.split import secret_blocks
from rowmill.pipeline.events import listening
from rowmill.pipeline.manifest import FlowRunInfo
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.reporting import reporting
from rowmill.pipeline.run import Run, open_run, targets_of


@contextmanager
def running(job: Job, options: RunOptions, day: date | None) -> Iterator[Run]:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    flow_run = context.flow_run
    with logging_to_prefect():
        when = scheduling.scheduled_time(context, day) if has_date(job) else None
        if day and not when:
            raise BadJob("date: neither input nor output has {date} in it. Put it in, or leave date empty.")
        options = replace(options, when=when, run_id=str(flow_run.id))
        with (
            open_run(job, options, prefect_blocks=_load_secret_blocks(job)) as run,
            RunPage(context, run.destination, run.recorder) as page,
            listening(page.show),
        ):
            # The name that it came with stays at the end: a person may have chosen it, and it tells runs apart.
            page.rename(f"{_name(job, options)} · {flow_run.name.rpartition(' · ')[2]}")
            run.recorder.manifest.flow_run = FlowRunInfo(str(flow_run.id), flow_run.name)
            with reporting(run):
                yield run


def _name(job: Job, options: RunOptions) -> str:
    """As in `reviews.csv → 2027-01-31/labelled.parquet`: a dated path is shown from its date on."""

    def short(written: str, path: str) -> str:
        fixed = written.partition("{date")[0].rpartition("/")[0] if "{date" in written else None
        tail = posixpath.basename(path.rstrip("/")) if fixed is None else path.removeprefix(fixed).strip("/")
        return secrets.redact(tail).partition("?")[0][-60:]

    filled = dated(job, options.when)
    output = short(job.output, filled.output) if job.output and filled.output else targets_of(filled).output.name
    source, output = filled.input_options.table or short(job.input, filled.input), filled.output_options.table or output
    sample = f" (first {options.limit:,})" if options.limit else ""
    return f"{source} → {output}{sample}".encode(errors="replace").decode()


def _load_secret_blocks(job: Job) -> dict[str, str]:
    names = secret_blocks(job)
    return load_blocks(names) if names else {}
