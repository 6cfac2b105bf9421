"""`rowmill export`."""

import json

import click

from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.job.job import Job


@click.command(cls=JobCommand)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only N rows, into <stem>.sample.partial.<ext>.")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest on standard output.")
@log_options
def export(job: Job, limit: int | None, as_json: bool, log_file: str | None, debug: bool) -> None:
    """Write the answers so far to <stem>.partial.<ext>, with the unanswered rows marked.

    Works during a run or after a stop. Asks nothing, loads no model and runs no output check.

    \b
    Example:
      rowmill export job.yaml
    """
    Console(log_file, debug)
    from rowmill.pipeline.options import RunOptions
    from rowmill.pipeline.partial import export_partial
    from rowmill.report.summary import summary

    manifest = export_partial(job, RunOptions(limit))
    click.echo(summary(manifest), err=True)
    if as_json:
        click.echo(json.dumps(manifest, indent=1))
