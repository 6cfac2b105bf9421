"""`rowmill check`."""

import click

from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.job.job import Job


@click.command(cls=JobCommand)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Look at only the first N rows.")
@click.option("--show", type=click.IntRange(0), default=3, metavar="N", help="How many rendered prompts to show (3).")
@log_options
def check(job: Job, limit: int | None, show: int, log_file: str | None, debug: bool) -> None:
    """Check a job and its input, and say what a run would ask. Needs no model, and writes nothing.

    \b
    Examples:
      rowmill check job.yaml           # the first prompts, and the counts
      rowmill check job.yaml --input-price 0.15 --output-price 0.6  # the cost

    Exit codes: 0 ready, 2 bad job, 3 input refused.
    """
    Console(log_file, debug)
    from rowmill.pipeline.options import RunOptions
    from rowmill.pipeline.preview import preview

    click.echo(preview(job, RunOptions(limit), show))
