"""`rowmill tune`."""

import json
from typing import Any

import click

from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.job.job import Job


@click.command(cls=JobCommand)
@click.option("--max-batch-size", type=click.IntRange(1), default=1024, show_default=True, help="Try no more rows.")
@click.option("--seconds", type=click.FloatRange(0), default=5, show_default=True, help="Time each size this long.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@log_options
def tune(job: Job, max_batch_size: int, seconds: float, as_json: bool, log_file: str | None, debug: bool) -> None:
    """Find the largest batch that fits, and the fastest, on the transformers engine. Stores and publishes nothing.

    \b
    Example:
      rowmill tune job.yaml --max-batch-size 256
    """
    Console(log_file, debug)
    from rowmill.pipeline.tuning import tune_job

    report = tune_job(job, max_batch_size, seconds)
    click.echo(json.dumps(report, indent=1) if as_json else describe(report))


def describe(report: dict[str, Any]) -> str:
    speeds = {timing["batch_size"]: timing["tokens_per_second"] for timing in report["timings"]}
    largest, fastest = report["largest"], report["fastest"]
    more = " or more" if largest == report["max_batch_size"] else ""
    how = ", estimated from its free memory" if report["largest_is_estimate"] else ""
    gain = speeds[fastest] / speeds[None] if speeds.keys() >= {fastest, None} else None
    if gain is not None and gain < 1.1:
        advice = "The engine's own choice is as fast, to within 10%, so leave engine_options.batch_size unset."
    else:
        advice = f"To use it, set engine_options.batch_size to {fastest}."
    return (
        f"Largest batch of the longest row ({report['longest_row_tokens']:,} tokens) on {report['device']}{how}: "
        f"{largest:,}{more}\nFastest batch size: {fastest:,}. {advice}"
    )
