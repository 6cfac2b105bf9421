"""`rowmill run`."""

import gc
import json
import logging
from typing import Any

import click

from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.job import Job
from rowmill.job.split import check_settings

log = logging.getLogger(__name__)


@click.command(cls=JobCommand)
@click.option("--limit", type=click.IntRange(1), help="Try only the first N rows, into <stem>.sample.<ext>.")
@click.option("--fresh", is_flag=True, help="Ask everything again, and look up the model's newest commit.")
@click.option("--retry-invalid", is_flag=True, help="Ask again for the answers that break output_schema.")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest on standard output.")
@log_options
def run(job: Job, as_json: bool, log_file: str | None, debug: bool, **options: Any) -> None:
    """Run a job, or go on with it, and publish its output.

    Exit codes: 0 published, 2 bad job, 3 input refused, 4 output failed its checks, 1 anything else.
    """
    manifest = run_job(job, Console(log_file, debug), **options)
    if as_json:
        click.echo(json.dumps(manifest, indent=1))


def run_job(job: Job, console: Console, **options: Any) -> dict[str, Any]:
    """Runs the flow with a progress bar and a summary. `options` are the flow's other parameters."""
    from rowmill.flows.embedded_server import prefect_api

    # Imports and batches of rows make millions of objects, none of them garbage, and each collection walks them all.
    gc.set_threshold(50_000, 20, 20)
    with prefect_api() as wait_for_server:
        from rowmill.executors import watching
        from rowmill.flows import infer_dataset
        from rowmill.report.summary import summary
        from rowmill.validation import validate_checks

        console.take_over_logging()
        validate_checks(check_settings(job))
        wait_for_server()
        with watching(console.show):
            manifest = infer_dataset(job, **options)
        log.info("%s", summary(manifest))
    return manifest
