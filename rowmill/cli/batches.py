"""`rowmill batches`."""

from datetime import datetime
from typing import Any

import click

from rowmill._util.humanize import count, printable
from rowmill._util.secrets import redact
from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.errors import BadJob, RowmillError
from rowmill.job.job import Job


class _WithOptionalInput(JobCommand):
    """A job from Python has no file or input to name, so its store, model and server are enough."""

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["of_any_job"] = not ctx.meta["job_file"] and "input" not in ctx.meta["overrides"]
        if ctx.params["of_any_job"]:
            ctx.meta["overrides"]["input"] = "unread.jsonl"
        return super().invoke(ctx)


@click.command(cls=_WithOptionalInput)
@click.option("--cancel", is_flag=True, help="Cancel them. The next run keeps what they had answered.")
@click.option("--forget", is_flag=True, help="Cancel and give up those that --id names, with their answers.")
@click.option("--id", "ids", multiple=True, help="Only this batch, even if another job submitted it. May be repeated.")
@log_options
def batches(
    job: Job, of_any_job: bool, cancel: bool, forget: bool, ids: tuple[str, ...], log_file: str | None, debug: bool
) -> None:
    """List the batches that a job has submitted and not yet collected, or cancel them.

    With no job file and no input, it lists all of the store's.

    \b
    Examples:
      rowmill batches job.yaml
      rowmill batches job.yaml --cancel
    """
    if cancel and of_any_job and not ids:
        raise BadJob("--cancel could hit other jobs' batches here. Name the job's file, or each batch's --id.")
    if forget and not ids:
        raise BadJob("--forget gives up answers that may be paid for, so it needs each batch's --id.")
    Console(log_file, debug)
    from rowmill.pipeline.batches import manage_batches

    found, others = manage_batches(job, ids, of_any_job=of_any_job, cancel=cancel, forget=forget)
    rows = [
        (
            one.name,
            f"{datetime.fromtimestamp(one.made).astimezone():%Y-%m-%d %H:%M %Z}",
            f"{one.requests:,}",
            f"{one.done:,}",
            one.status,
        )
        for one in found
    ]
    table = [("Batch", "Submitted", "Requests", "Done", "Status"), *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo(printable(redact("  ".join(map(str.ljust, row, widths)).rstrip())))
    if not found:
        click.echo(f"This {'store' if of_any_job else 'job'} has no batch that waits to be collected.")
    if others and not ids:
        click.echo(printable(f"Other jobs on its store have {count(len(others), 'batch')}: {', '.join(others)}"))
    if cancel and (left := [one.name for one in found if one.is_unreached]):
        raise RowmillError(f"{', '.join(left)} could not be cancelled. The status above says why.")
