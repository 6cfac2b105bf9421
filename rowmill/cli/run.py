"""`rowmill run`."""

import atexit
import gc
import json
import logging
import os
import sys
from contextlib import suppress
from typing import Any

import click

from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.errors import Pending
from rowmill.job.job import Job
from rowmill.job.split import check_settings, output_settings
from rowmill.job.steps import model_jobs

log = logging.getLogger(__name__)

no_wait_option = click.option(
    "--no-wait", "wait", flag_value=False, default=True, help="Submit and collect batches, but do not wait for them."
)


@click.command(cls=JobCommand)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Try the first N rows, into <stem>.sample.<ext>.")
@click.option("--fresh", is_flag=True, help="Ask everything again, and look up the model's newest commit.")
@click.option("--retry-invalid", is_flag=True, help="Ask again for the answers that break output_schema.")
@no_wait_option
@click.option("--no-prefect", is_flag=True, help="Start at once, and leave no flow run in Prefect.")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest on standard output.")
@log_options
def run(job: Job, as_json: bool, log_file: str | None, debug: bool, **options: Any) -> None:
    """Run a model over every row, and write the output. Run it again to resume, or to answer only new rows.

    \b
    Examples:
      rowmill run --input reviews.csv --output answers.csv \\
          --model HuggingFaceTB/SmolLM2-135M-Instruct \\
          --prompt 'Sum up: {{ text }}'
      rowmill run job.yaml --limit 20       # try a job file on 20 rows
      rowmill run job.yaml --max-tokens 64  # a flag overrides the file
      rowmill run job.yaml --url http://127.0.0.1:8000/v1  # ask a server

    Exit codes: 0 published, 2 bad job, 3 input refused, 4 output failed its checks, 5 batches pending, 1 anything else.
    """
    manifest = run_job(job, Console(log_file, debug), **options)
    if as_json:
        click.echo(json.dumps(manifest, indent=1))
    if manifest["status"] == "pending":
        sys.exit(Pending.exit_code)


def run_job(job: Job, console: Console, *, no_prefect: bool = False, **options: Any) -> dict[str, Any]:
    """Runs it with a progress bar and a summary. `options` are those of `RunOptions`."""
    # Imports and batches of rows make millions of objects, none of them garbage, and each collection walks them all.
    gc.set_threshold(50_000, 20, 20)
    manifest = _run_directly(job, console, options) if no_prefect else _run_as_flow(job, console, options)
    # With torch or Great Expectations loaded, the collections at the interpreter's exit take seconds.
    # Only the user's code may need them, to close a file that it has left open.
    if not _runs_users_code(job):
        atexit.register(gc.freeze)
    return manifest


def _runs_users_code(job: Job) -> bool:
    from rowmill.output.formatters import has_users_formatter

    return has_users_formatter(output_settings(job)) or any(one.engine == "python" for one in model_jobs(job))


def _run_directly(job: Job, console: Console, options: dict[str, Any]) -> dict[str, Any]:
    from rowmill.pipeline.direct import run_stages
    from rowmill.pipeline.events import listening, on_progress
    from rowmill.pipeline.options import RunOptions
    from rowmill.pipeline.run import open_run
    from rowmill.report.summary import summary

    try:
        with listening(on_progress(console.progress.show)), open_run(job, RunOptions(**options)) as opened:
            _, manifest = run_stages(opened)
    except Pending as pending:
        manifest = pending.manifest
    log.info("%s", summary(manifest))
    return manifest


def _run_as_flow(job: Job, console: Console, options: dict[str, Any]) -> dict[str, Any]:
    from rowmill.flows.embedded_server import prefect_api

    with prefect_api() as wait_for_server:
        from rowmill.flows import infer_dataset
        from rowmill.flows.outage import ServerGone, call_flow, server_answers
        from rowmill.pipeline.events import listening, on_progress
        from rowmill.report.summary import summary
        from rowmill.validation import validate_checks

        console.take_over_logging()
        logging.raiseExceptions = False  # Or Prefect prints an error for each batch of lines that it cannot send.
        validate_checks(check_settings(job))
        wait_for_server()
        try:
            with listening(on_progress(console.progress.show)):
                manifest = call_flow(infer_dataset, job, **options)
        except ServerGone as gone:
            log.warning("The Prefect server does not answer, so the job runs without it.")
            return _run_directly(job, console, options | {"run_id": gone.run_id})
        finally:
            if not server_answers():
                click.get_current_context().find_root().call_on_close(_exit_at_once)
        log.info("%s", summary(manifest))
    return manifest


def _exit_at_once() -> None:
    """At a normal exit, Prefect would spend seconds on each event that it could not send, without limit."""
    match sys.exception():
        case None:
            code = 0
        case SystemExit(code=int(code)) | click.exceptions.Exit(exit_code=code):
            pass
        case click.ClickException(exit_code=code) as error:
            error.show()
        case _:
            code = 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # It may be closed.
            stream.flush()
    os._exit(code)
