"""The table of subcommands, and how a failure becomes a message and an exit code."""

import logging
import os
import signal
import sys
from types import FrameType
from typing import Any

import click

from rowmill._util.humanize import printable
from rowmill._util.imports import load
from rowmill._util.secrets import reading_blocks, redact
from rowmill._util.telemetry import usage_reporting_off
from rowmill.cli.blocks import read_blocks
from rowmill.cli.streams import make_streams_optional
from rowmill.errors import RowmillError

log = logging.getLogger("rowmill.cli.traceback")

# Each command's function, and its summary, which is here so that help imports none of them.
_COMMANDS = {
    "run": ("run:run", "Run a job, or go on with it, and publish its output."),
    "check": ("check:check", "Check a job and its input, and say what a run would ask."),
    "export": ("export:export", "Write the answers so far, and ask nothing."),
    "batches": ("batches:batches", "List a job's batches at its provider, or cancel them."),
    "serve": ("serve:serve", "Run a job file on a schedule, and from the Prefect UI."),
    "store": ("store:store", "Show and bound a store of answers."),
    "tune": ("tune:tune", "Find the largest batch that fits, and the fastest."),
    "requests": ("compat.requests:requests", "Post each JSON line as it is, with batchelor's options."),
    "infer": ("compat.infer:infer", "Run a language model over a column, with infer.py's options."),
    "workload": ("workload:workload", "Write a test load of token-id requests."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load(f"rowmill.cli.{_COMMANDS[cmd_name][0]}") if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.update(usage_reporting_off())
        ctx.with_resource(reading_blocks(read_blocks))  # It also keeps a run's secrets hidden after the run.
        make_streams_optional()
        stopped = _stop_on_signals()
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, SystemExit, BrokenPipeError):
            raise
        except BaseException as error:
            log.debug("The command failed.", exc_info=True)
            if stopped:  # Libraries turn an interrupt into errors of their own.
                message = "Stopped. The answers that had arrived are stored: run the same command again to go on."
            elif isinstance(error, RowmillError):
                message = f"Error: {error}"
            else:
                message = f"Unexpected error: {type(error).__name__}: {error}\nRun again with --debug to see where."
            click.echo(printable(redact(message)), err=True)
            sys.exit(error.exit_code if isinstance(error, RowmillError) else 1)


def _stop_on_signals() -> list[int]:
    """Makes SIGTERM and SIGHUP act as Ctrl-C does. Returns a list that gains each signal that arrives."""
    stopped: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        # A closing terminal sends SIGHUP twice, and a second signal would not wait for the last checkpoint.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        stopped.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, stop)
    return stopped


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="rowmill")
def main() -> None:
    """Run a model over every row of a dataset: checked, resumable, and never paid for twice.

    Start with `rowmill run --help`, which has examples.
    """
