"""`rowmill tune`."""

import heapq
import json
import logging
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from rowmill._util.secrets import redact
from rowmill.cli.console import Console, log_options
from rowmill.cli.jobflags import JobCommand
from rowmill.errors import BadJob, InputRefused, RowError
from rowmill.job import Job
from rowmill.job.split import input_settings
from rowmill.types import Request

if TYPE_CHECKING:
    from rowmill.pipeline.run import Run

log = logging.getLogger(__name__)

_LONGEST_ROWS, _TYPICAL_ROWS = 256, 1024


@click.command(cls=JobCommand)
@click.option("--max-batch-size", type=click.IntRange(1), default=1024, show_default=True, help="Try no more rows.")
@click.option("--seconds", type=click.FloatRange(0), default=5, show_default=True, help="Time each size this long.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@log_options
def tune(job: Job, max_batch_size: int, seconds: float, as_json: bool, log_file: str | None, debug: bool) -> None:
    """Find the largest batch that fits, and the fastest, on the transformers engine. Stores and publishes nothing."""
    Console(log_file, debug)
    report = tune_job(job, max_batch_size, seconds)
    click.echo(json.dumps(report, indent=1) if as_json else describe(report))


def tune_job(job: Job, max_batch_size: int = 1024, seconds: float = 5) -> dict[str, Any]:
    from rowmill._util.scratch import scratch_folder
    from rowmill.engines.pinning import choose_engine
    from rowmill.engines.transformers.tuning import Tuner
    from rowmill.pipeline.run import Run

    if (engine := choose_engine(job)) != "transformers":
        raise BadJob(f"engine: {engine} makes its own batches, so there is none to tune. Add --engine transformers.")
    with scratch_folder(job.scratch) as scratch:
        run = Run.prepare(job, scratch, read_only=True)
        longest, typical = _sample(run)
        log.info("Loading %s.", job.model)
        tuner = Tuner(job, run.model, longest, typical)
        largest = tuner.largest(max_batch_size)
        timings = []
        for timing in tuner.timings(largest, seconds):
            log.info("Batch size %4s: %7s tokens/s", timing.batch_size or "auto", f"{timing.tokens_per_second:,.0f}")
            timings.append(timing)
    fixed = [timing for timing in timings if timing.batch_size]
    return {
        "device": str(tuner.device),
        "longest_row_tokens": tuner.longest_tokens,
        "largest": largest,
        "largest_is_estimate": not tuner.tries_memory,
        "max_batch_size": max_batch_size,
        "fastest": max(fixed, key=lambda timing: timing.tokens_per_second).batch_size if fixed else 1,
        "timings": [timing._asdict() for timing in timings],
    }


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


def _sample(run: "Run") -> tuple[list[Request], list[Request]]:
    """The longest requests, and an even sample of all."""
    longest: list[tuple[int, int, Request]] = []
    typical: list[Request] = []
    chance = random.Random(0)
    for seen, request in enumerate(_requests(run)):
        push = heapq.heappush if len(longest) < _LONGEST_ROWS else heapq.heappushpop
        push(longest, (len(request.body), seen, request))
        if seen < _TYPICAL_ROWS:
            typical.append(request)
        elif (place := chance.randrange(seen + 1)) < _TYPICAL_ROWS:
            typical[place] = request
    if not typical:
        raise InputRefused(f"{redact(run.job.input)}: there is no row to ask. `rowmill check` says why.")
    return [request for *_, request in longest], typical


def _requests(run: "Run") -> Iterator[Request]:
    from rowmill.data import ingest
    from rowmill.modes.prompt import wanted_columns

    snapshot = ingest(input_settings(run.job), run.folder("input"), columns=wanted_columns(run.job))
    mode = run.mode(snapshot.schema)
    for batch in snapshot.partitions(mode.columns):
        for number, record in enumerate(batch.records(), batch.start):
            with suppress(RowError):
                if draft := mode.draft(record):
                    yield Request(b"", draft.body, attachments=draft.attachments, seed=number)
