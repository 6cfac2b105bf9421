"""`rowmill serve`."""

import logging
import os
from contextlib import ExitStack
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

import click

from rowmill._util.process import environment_defaults
from rowmill._util.secrets import redact_settings
from rowmill.cli.jobflags import JobCommand
from rowmill.cli.run import no_wait_option
from rowmill.errors import BadJob, did_you_mean
from rowmill.job.job import Job
from rowmill.job.split import check_settings


@click.command(cls=JobCommand)
@click.option("--cron", multiple=True, help="When to run, as in '0 2 * * *'. May be repeated.")
@click.option("--interval", type=click.IntRange(1), metavar="SECONDS", help="Run this often.")
@click.option("--timezone", default="UTC", show_default=True, help="The time zone of --cron and of {date}.")
@click.option("--name", help="The deployment's name. Default: from the job file's folder and name.")
@click.option("--approve-after", type=click.IntRange(1), metavar="N", help="Pause each run after a sample of N rows.")
@no_wait_option
@click.option("--port", type=click.IntRange(1, 65535), default=4200, help="The port for the server that it starts.")
@click.pass_context
def serve(
    context: click.Context,
    /,
    job: Job,
    cron: tuple[str, ...],
    interval: int | None,
    timezone: str,
    name: str | None,
    approve_after: int | None,
    wait: bool,
    port: int,
) -> None:
    """Run a job file on a schedule, and from the Prefect UI, until Ctrl-C. It needs no work pool.

    Each run reads the file anew, asks only for new and changed rows, and waits for the run before it. Without
    PREFECT_API_URL, this starts a Prefect server and its UI on this machine.

    \b
    Examples:
      rowmill serve job.yaml --cron '0 2 * * *' --timezone Europe/Berlin
      rowmill serve job.yaml --interval 3600
    """
    file, overrides = _job_file(context.meta["job_file"]), context.meta["overrides"]
    for flag, value in {"JOB.yaml": file, **overrides}.items():
        if redact_settings(value, flag.rpartition(".")[2]) != value:
            raise BadJob(
                f"{flag}: it holds a credential, which Prefect would store as plain text. Put the field in the job "
                "file, or name the secret: api_key_env, or env:VARIABLE as an option's value."
            )

    from rowmill.flows import PREFECT_DEFAULTS, infer_job_file
    from rowmill.flows.embedded_server import prefect_api
    from rowmill.flows.local_server import local_server
    from rowmill.flows.proxy import no_proxy_for_loopback
    from rowmill.flows.supervising import supervise
    from rowmill.job.dates import dated
    from rowmill.pipeline.run import refuse_overlap
    from rowmill.validation import validate_checks

    # isort: split
    from prefect import aserve
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
    from prefect.types.entrypoint import EntrypointType

    schedules = _schedules(cron, interval, timezone)
    validate_checks(check_settings(job))
    today = dated(job)
    if not job.storage_options:  # Secret blocks are loaded only by a run.
        refuse_overlap(today)
    path = PurePosixPath(file)
    name = name or (path.parent.name if path.stem == "job" else path.stem) or "job"
    if set(name) & set("/%&><"):
        raise BadJob(f"Prefect takes none of / % & > < in the name {name}. Choose another with --name.")
    parameters = {"job_file": file, "overrides": overrides, "approve_after": approve_after}

    async def work() -> None:
        deployment = await infer_job_file.ato_deployment(
            name=name,
            description=f"Runs `{file}`, for as long as `rowmill serve` does.",
            schedules=schedules,
            paused=False,
            parameters={name: value for name, value in parameters.items() if value} | ({} if wait else {"wait": False}),
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        await aserve(deployment, limit=1, print_starting_message=False)

    with environment_defaults(PREFECT_DEFAULTS), no_proxy_for_loopback(), ExitStack() as stack:
        if configured := get_current_settings().api.url:
            stack.enter_context(prefect_api())()
        else:
            click.echo("No Prefect server is configured, so one is started on this machine.", err=True)
            stack.enter_context(local_server(port))
            stack.enter_context(temporary_settings({PREFECT_API_URL: os.environ["PREFECT_API_URL"]}))
        ui = str(get_current_settings().ui_url or get_current_settings().api.url).removesuffix("/api")
        times = [f"at {one} ({timezone})" for one in cron] + ([f"every {interval} s"] if interval else [])
        when = " and ".join(times)
        click.echo(f"Serving {file} as {name}, {when or 'with no schedule'}. Its runs are at {ui}", err=True)
        # Prefect would say so every few seconds, for as long as a run waits for the one before it.
        logging.getLogger("prefect.runner").addFilter(lambda record: "(at capacity)" not in record.getMessage())
        supervise(work, None if configured else lambda one: one.name == name and not one.work_pool_name)
    click.echo("Stopped. The schedule is paused until this command runs again.", err=True)


def _job_file(given: str | None) -> str:
    if given is None:
        raise BadJob("serve needs a job file, as in: rowmill serve job.yaml --cron '0 2 * * *'")
    return given if "://" in given else os.path.abspath(os.path.expanduser(given))


def _schedules(crons: tuple[str, ...], interval: int | None, timezone: str) -> list[Any]:
    from zoneinfo import available_timezones

    from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

    if timezone not in (zones := available_timezones()):
        hint = did_you_mean(timezone, zones) or " Name one such as Europe/Berlin."
        raise BadJob(f"--timezone: there is no time zone {timezone}.{hint}")
    schedules: list[Any] = (
        [IntervalSchedule(interval=timedelta(seconds=interval), timezone=timezone)] if interval else []
    )
    for cron in crons:
        try:
            schedules.append(CronSchedule(cron=cron, timezone=timezone))
        except ValueError:
            raise BadJob(f"--cron: {cron} is not a schedule. Give five fields in quotes, as in '0 2 * * *'.") from None
    return schedules
