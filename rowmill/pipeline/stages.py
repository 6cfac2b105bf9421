"""The stages of a run. The flow calls them as tasks, and `direct.py` as they are."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import duckdb
import numpy as np

from rowmill import cluster, data, validation
from rowmill._util.event_loop import run_until_signal
from rowmill._util.files import Location
from rowmill._util.secrets import redact_error
from rowmill.cluster import ShardedTable, Workers, as_task
from rowmill.data import Table
from rowmill.errors import InputRefused, OutputRejected, ScratchError, StorageError
from rowmill.executors.driver import ChunkRunner, run_plan
from rowmill.job.settings import CheckSettings, InputSettings
from rowmill.output.destination import Destination, Output
from rowmill.output.publish import WrittenOutput, publish_files
from rowmill.output.targets import Targets
from rowmill.pipeline import events
from rowmill.pipeline.assembly import Assembly
from rowmill.pipeline.events import emit
from rowmill.pipeline.manifest import Status
from rowmill.pipeline.preflight import preflight
from rowmill.pipeline.recorder import Recorder
from rowmill.plan import Plan
from rowmill.report.page import REPORT, UNPUBLISHED_REPORT
from rowmill.report.spread import spreads
from rowmill.report.survey import Survey
from rowmill.steps import ModelStep, Step, TableStep
from rowmill.steps.base import naming
from rowmill.steps.cascade import CascadeStep

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

_FIRST_ROWS_FOR_WHERE = 10_000


def _stage(function: Callable[P, T]) -> Callable[P, T]:
    name = function.__name__

    @wraps(function)
    def timed(*args: P.args, **kwargs: P.kwargs) -> T:
        step = next((argument.name for argument in args if isinstance(argument, Step)), None)
        step = None if name == "ingest" else step
        emit(events.StageStarted(name, step))
        began = time.monotonic()
        try:
            with naming(step):
                result = function(*args, **kwargs)
        except (OSError, duckdb.IOException) as error:
            raise ScratchError(f"{name.replace('_', ' ')}: {error}") from error
        except Exception as error:
            redact_error(error)  # Prefect keeps its message as the task's state.
            raise
        emit(events.StageFinished(name, time.monotonic() - began))
        return result

    return timed


@_stage
def ingest(
    source: InputSettings,
    columns: Sequence[str],
    limit: int | None,
    scratch: Path,
    where: TableStep | None = None,
    workers: Workers | None = None,
) -> Table:
    """`limit` counts the rows that `where` keeps. With `workers`, this stage and those after it run on a cluster."""
    folder = scratch / "input"

    def read_rows(most: int | None) -> Table:
        if workers:
            return cluster.ingest(workers, source, columns)
        return data.ingest(source, folder, limit=most, columns=columns)

    if where is None:
        table = read_rows(limit)
        emit(events.InputRead(source.name, table.files, table.digest, table.version))
        return table
    # A file is read again, and further, until it gives enough. A stream could not be.
    rows = None if limit is None or source.in_memory else max(limit, _FIRST_ROWS_FOR_WHERE)
    while True:
        read = read_rows(rows)
        table, counts = cluster.transform(read, where)
        if rows is None or limit is None or read.rows < rows or table.rows >= limit:
            break
        rows *= 10
    emit(events.InputRead(source.name, table.files, table.digest, read.version))
    rows_in = read.rows
    if limit is not None and table.rows > limit:
        table = data.first_rows(table, limit, folder)
        rows_in = int(data.ancestor_ids(table, np.array([limit - 1]))[0]) + 1
    emit(events.StepFinished(where, rows_in, table.rows, counts))
    return table


@_stage
def check_input(
    table: Table, name: str, steps: Sequence[Step], assembly: Assembly, checks: CheckSettings, destination: Destination
) -> Table:
    """Returns the table with the rows that `on_invalid: mark` marked. `name` is the input's."""
    preflight(table, steps, assembly, checks, destination)
    verdict = validation.Verdict()
    if checks.checks.input:
        verdict, table = as_task(table, validation.check_input, checks, table)
    emit(events.Checked("input", verdict))
    if not verdict.passed:
        raise InputRefused(
            f"{name} breaks its checks, so no model was loaded.\n{verdict.describe()}\n"
            "Fix the input, or set checks.on_invalid to mark to fail only the rows that break a check."
        )
    return table


@_stage
def plan(table: Table, step: ModelStep) -> Plan:
    made = cluster.plan(table, step) if isinstance(table, ShardedTable) else step.plan(table)
    emit(events.Planned(made, step))
    return made


@_stage
def sample(step: CascadeStep) -> Plan:
    part = step.sample()
    emit(events.PartPlanned(part, step))
    return part


@_stage
def calibrate(step: CascadeStep) -> Plan:
    part = step.calibrate()
    emit(events.PartPlanned(part, step))
    return part


@_stage
def infer(plan: Plan, step: ModelStep, runner: ChunkRunner | None = None) -> None:
    async def ask(part: Plan) -> None:
        executor, cached_chunks = step.executor(part, on_progress=emit), None
        try:
            cached_chunks = await run_plan(executor, runner or ChunkRunner())
        finally:
            own = replace(part, chunks=()) if executor.remainder else part  # The next executor counts its chunks.
            emit(events.InferenceEnded(own, executor.progress, executor.cluster, cached_chunks, step))
        if executor.remainder:
            await ask(executor.remainder)

    run_until_signal(ask(plan))


@_stage
def merge(table: Table, plan: Plan, step: ModelStep) -> Table:
    merged, counts = cluster.merge(table, plan, step) if isinstance(table, ShardedTable) else step.merge(table, plan)
    seen = _for_report(as_task, merged, spreads, merged, step.last_mode.summarised_columns)
    emit(events.StepFinished(step, table.rows, merged.rows, counts, seen or ()))
    return merged


@_stage
def transform(table: Table, step: TableStep) -> Table:
    made, counts = cluster.transform(table, step)
    seen = _for_report(as_task, made, spreads, made, [step.name]) if step.kind == "compute" else None
    emit(events.StepFinished(step, table.rows, made.rows, counts, seen or ()))
    return made


@_stage
def assemble(table: Table, assembly: Assembly, destination: Destination) -> Output:
    whole = cluster.for_each_shard(table, assembly.whole, columns=[])
    summed_up, published = as_task(whole, _sum_up, whole, assembly)
    emit(summed_up)
    return cluster.prepare_output(whole, published, assembly.mode_to_format(), destination)


def _sum_up(whole: Table, assembly: Assembly) -> tuple[events.Assembled, Table]:
    """Also returns the columns to publish."""
    seen = _for_report(assembly.survey, whole) or Survey()
    summed_up = events.Assembled(whole.rows, assembly.failures(whole), assembly.metrics.compute(whole), seen)
    return summed_up, assembly.published(whole)


def _for_report(look: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
    try:
        return look(*args, **kwargs)
    except Exception as error:  # No value in a row may cost the run for the sake of its report.
        log.warning("The report will lack some of its rows or answers: %s", error)
        return None


@_stage
def check_output(output: Output, checks: CheckSettings, destination: Destination, recorder: Recorder) -> None:
    verdict = as_task(output.table, validation.check_output, checks, output.table)
    emit(events.Checked("output", verdict))
    if verdict.passed:
        return
    remedy = (
        "Its answers are stored: fix the job or its checks and run again, without fresh, and they are not paid twice."
    )
    if targets := destination.targets:
        cause = f"{targets} was not published, because it breaks its checks."
        remedy = f"{_keep_rejected(output, targets, recorder)} {remedy}"
    else:
        cause = "The output breaks its checks."
        remedy += " To get the rows as they are, pass max_failed_fraction=1 and no output checks."
    as_task(output.table, destination.compact)
    raise OutputRejected(f"{cause}\n{verdict.describe()}\n{remedy}")


@_stage
def publish(output: Output, destination: Destination, recorder: Recorder) -> dict[str, Any]:
    """Returns the manifest."""
    if destination.targets:
        manifest = write_output(output, destination.targets, destination.targets.beside(REPORT), recorder, "published")
    else:
        manifest = recorder.manifest.ended("finished").to_dict()
    destination.tidy_after_publishing()
    as_task(output.table, destination.compact)
    return manifest


def _keep_rejected(output: Output, targets: Targets, recorder: Recorder) -> str:
    """Returns a sentence that says where."""
    aside, report = targets.variant("rejected"), targets.beside(UNPUBLISHED_REPORT)
    recorder.manifest.report = report.url
    try:
        write_output(output, aside, report, recorder, "rejected")
    except StorageError as error:  # As when only the output folder itself can be written. The verdict matters more.
        log.warning("%s", error)
        recorder.manifest.output = None
        return f"It could not be kept in {aside.output}."
    return f"It is kept in {aside.output}."


def write_output(
    output: Output, targets: Targets, report: Location, recorder: Recorder, status: Status
) -> dict[str, Any]:
    """Returns the manifest. The old `report` is removed."""
    manifest, written = cluster.with_files(output, targets, partial(_publish, targets, report, recorder, status))
    emit(written)
    return manifest


def _publish(
    targets: Targets, report: Location, recorder: Recorder, status: Status, output: Output
) -> tuple[dict[str, Any], events.OutputWritten]:
    """On a cluster, `recorder` is a copy, so the caller emits the event."""
    began, attempts = time.monotonic(), []

    def describe(written: WrittenOutput) -> dict[str, Any]:
        attempts.append(events.OutputWritten(written, output.neutralised_cells, time.monotonic() - began))
        recorder.record(attempts[-1])
        return recorder.manifest.ended(status).to_dict()

    return publish_files(output.records, output.files, targets, describe, report), attempts[-1]
