"""Runs a job's expectations over a snapshot, each in the way that its kind allows."""

import heapq
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, repeat
from pathlib import Path

import pyarrow as pa

from rowmill.datasets import Snapshot
from rowmill.errors import BadJob
from rowmill.job import Job
from rowmill.scratch import scratch_folder
from rowmill.validation import misfits, query_check, row_checks, whole_checks
from rowmill.validation.check import Check
from rowmill.validation.fields import CannotRun, Field, NoSuchField
from rowmill.validation.findings import Tally
from rowmill.validation.frames import Frames, Table, find_fields
from rowmill.validation.results import CheckResult, FailingRow, shortened
from rowmill.validation.suites import Side, load_checks

log = logging.getLogger(__name__)
_WAYS = row_checks.WAYS | whole_checks.WAYS | {query_check.NAME: query_check.unexpected_rows}


def vet(job: Job, output_schema: pa.Schema | None) -> None:
    load_checks(job, "input")
    for check in load_checks(job, "output"):
        if output_schema is None:
            continue
        try:
            fields = find_fields(check, output_schema)
            misfits.refuse_misfit(job, check, fields, {name: field.type for name, field in fields.items()})
        except CannotRun as error:
            raise BadJob(f"checks.output: {check.name} could not run on the output: {error}") from error


def judge(job: Job, side: Side, snapshot: Snapshot) -> tuple[tuple[CheckResult, ...], Snapshot]:
    table = Table(snapshot, skip_marked=side == "input")
    marking = side == "input" and job.checks.on_invalid == "mark"
    results, to_mark = [], []
    with scratch_folder(job.scratch) as scratch:
        for number, check in enumerate(load_checks(job, side)):
            (folder := scratch / str(number)).mkdir()
            result, tally = _result(job, check, table, folder)
            if marking and tally and tally.unexpected and result.blocking and not result.passed:
                to_mark.append(zip(tally.rows(), repeat(f"{check.name} on {result.column} ({check.expected})")))
                result = replace(result, blocking=False, detail=f"{result.detail} Their rows are marked as failed.")
            results.append(result)
            for spilled in (*folder.glob("*.parquet"), *folder.glob("numbers")):
                spilled.unlink()
        if to_mark:
            snapshot = snapshot.marked(_problems(heapq.merge(*to_mark)))
    return tuple(results), snapshot


def _result(job: Job, check: Check, table: Table, folder: Path) -> tuple[CheckResult, Tally | None]:
    column = ", ".join(check.columns) or None
    try:
        way = _WAYS.get(check.expectation.expectation_type, whole_checks.in_memory)
        schema = table.snapshot.schema
        fields = find_fields(check, schema)
        if way is whole_checks.in_memory and not check.columns:
            fields |= {name: Field.find(name, schema) for name in schema.names}
        column = ", ".join(str(fields[name]) for name in check.columns) or None
        frames = Frames(check, table, fields)
        types = {name: surveyed.type for name, surveyed in frames.columns.items()}
        misfits.refuse_misfit(job, check, fields, types)
        finding = way(frames, folder)
    except OSError:
        raise
    except Exception as error:  # Whatever stops a check, from a missing column to values that pandas cannot compare.
        return _not_run(check, column, error), None
    tally = finding.tally
    detail = f"{check.expected}; {finding.seen}.{'' if finding.passed else misfits.hint(job, check, fields, types)}"
    first = tuple(
        FailingRow(row, table.snapshot.place(row), value) for row, value in (tally.first if tally else {}).items()
    )
    count = tally.unexpected if tally else None
    return CheckResult(check.name, column, finding.passed, check.blocking, count, detail, first), tally


def _not_run(check: Check, column: str | None, error: Exception) -> CheckResult:
    if isinstance(error, NoSuchField) and check.name == "expect_column_to_exist":
        return CheckResult(check.name, column, False, check.blocking, None, shortened(str(error), 1000))
    log.debug("%s could not run", check.name, exc_info=error)
    cause = " ".join(str(error).split()) or type(error).__name__
    if not isinstance(error, CannotRun):
        cause = f"{shortened(cause, 300).rstrip('.')}. Correct the check, or the column's type."
    return CheckResult(check.name, column, False, True, None, f"could not run: {shortened(cause, 1000)}")


def _problems(blamed: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for row, reasons in groupby(blamed, key=lambda pair: pair[0]):
        yield row, "invalid input: " + "; ".join(dict.fromkeys(reason for _, reason in reasons))
