"""Times batch sizes of the transformers engine on a job's own requests."""

import heapq
import logging
import random
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

from rowmill.engines.pinning import choose_engine
from rowmill.engines.recordings import segment_request
from rowmill.engines.transformers.tuning import Tuner
from rowmill.errors import BadJob, InputRefused, RowError
from rowmill.job.job import Job
from rowmill.job.settings import ImageSettings
from rowmill.job.split import engine_settings
from rowmill.media.audio import segments_of
from rowmill.pipeline import stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from rowmill.steps import ModelStep
from rowmill.types import Request

log = logging.getLogger(__name__)

_LONGEST_ROWS, _TYPICAL_ROWS = 256, 1024
_TYPICAL_RECORDINGS = 64


def tune_job(job: Job, max_batch_size: int = 1024, seconds: float = 5) -> dict[str, Any]:
    if job.steps:
        raise BadJob("steps: tune times one model. Give it a job with only the fields of the step to be tuned.")
    if job.cascade.model:
        raise BadJob("cascade: tune times one model. Remove cascade, or give it a job with the cheap model alone.")
    if (engine := choose_engine(engine_settings(job))) != "transformers":
        raise BadJob(f"engine: {engine} makes its own batches, so there is none to tune. Set it to transformers.")
    with open_run(job, RunOptions(read_only=True, ignore_store=True)) as run, ExitStack() as stack:
        [step] = run.steps
        assert isinstance(step, ModelStep)
        table = stages.ingest(run.input, run.wanted_columns, run.limit, run.scratch, run.where)
        longest, typical = _sample(stages.plan(table, step).missing_requests())
        assignment = step.assignment
        if assignment.engine.requests.has_audio:
            longest, typical = [], _first_segments(typical, assignment.engine.images)
        tuner = stack.enter_context(closing(Tuner(assignment.engine, assignment.model, longest, typical)))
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


def _first_segments(recordings: list[Request], settings: ImageSettings) -> list[Request]:
    """A batch is made of segments, and none is longer than a long recording's first."""
    segments, errors = [], []
    for request in recordings[:_TYPICAL_RECORDINGS]:
        try:
            segments.append(segment_request(request, next(segments_of(request, settings))))
        except RowError as error:
            errors.append(error)
    if errors and not segments:
        raise InputRefused(f"None of the sampled rows can be asked. The first says: {errors[0]}")
    return segments


def _sample(requests: Iterable[Request]) -> tuple[list[Request], list[Request]]:
    """The longest requests, and an even sample of all."""
    longest: list[tuple[int, int, Request]] = []
    typical: list[Request] = []
    chance = random.Random(0)
    for seen, request in enumerate(requests):
        push = heapq.heappush if len(longest) < _LONGEST_ROWS else heapq.heappushpop
        push(longest, (len(request.body), seen, request))
        if seen < _TYPICAL_ROWS:
            typical.append(request)
        elif (place := chance.randrange(seen + 1)) < _TYPICAL_ROWS:
            typical[place] = request
    chance.shuffle(typical)  # A plan is in order of length or of prefix, and only its start may be timed.
    return [request for *_, request in longest], typical
