"""Runs a job's expectations over a snapshot, each in the way that its kind allows."""

import heapq
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, repeat
from pathlib import Path

import duckdb
import pyarrow as pa

from rowmill._util.scratch import scratch_folder
from rowmill.data import Table
from rowmill.errors import BadJob
from rowmill.job.settings import CheckSettings
from rowmill.types import INVALID_INPUT, Failure
from rowmill.validation import query_check, row_checks, type_errors, whole_checks
from rowmill.validation.column_copy import ColumnCopy
from rowmill.validation.column_types import is_text
from rowmill.validation.expectation import Check
from rowmill.validation.fields import CannotRun, Field, NoSuchField
from rowmill.validation.findings import Finding
from rowmill.validation.frames import Frames, find_fields
from rowmill.validation.results import CheckResult, FailingRow, shortened
from rowmill.validation.suites import Side, load_checks

log = logging.getLogger(__name__)
_WAYS = row_checks.WAYS | whole_checks.WAYS | {query_check.NAME: query_check.unexpected_rows}


def vet(settings: CheckSettings, output_schema: pa.Schema | None) -> None:
    load_checks(settings, "input")
    for check in load_checks(settings, "output"):
        if output_schema is None:
            continue
        try:
            fields = find_fields(check, output_schema)
            type_errors.refuse_type_error(settings, check, fields, {name: field.type for name, field in fields.items()})
        except CannotRun as error:
            raise BadJob(f"checks.output: {check.name} could not run on the output: {error}") from error


def judge(settings: CheckSettings, side: Side, snapshot: Table) -> tuple[tuple[CheckResult, ...], Table]:
    checks = load_checks(settings, side)
    marking = side == "input" and settings.checks.on_invalid == "mark"
    results, to_mark = [], []
    with scratch_folder(settings.scratch) as scratch:
        table = ColumnCopy(snapshot, _columns_read(checks, snapshot.schema), scratch, skip_marked=side == "input")
        for number, check in enumerate(checks):
            (folder := scratch / str(number)).mkdir()
            column, finding = _run(settings, check, table, folder)
            result = _result(check, column, finding, snapshot)
            if marking and finding.tally and finding.tally.unexpected and result.blocking and not result.passed:
                to_mark.append(zip(finding.tally.rows(), repeat(f"{column}: {check.expected}")))
                result = replace(result, blocking=False, detail=f"{result.detail} Their rows are marked as failed.")
            else:
                shutil.rmtree(folder)
            results.append(result)
        if to_mark:
            snapshot = snapshot.marked(_failures(heapq.merge(*to_mark)))
    return tuple(results), snapshot


def _way(check: Check) -> Callable[[Frames, Path], Finding]:
    return _WAYS.get(check.expectation.expectation_type, whole_checks.in_memory)


def _fields(check: Check, schema: pa.Schema) -> dict[str, Field]:
    reads_all = _way(check) is whole_checks.in_memory and not check.columns
    return find_fields(check, schema) | {name: Field.find(name, schema) for name in schema.names if reads_all}


def _columns_read(checks: list[Check], schema: pa.Schema) -> set[str]:
    columns = set(schema.names if any(check.name == query_check.NAME for check in checks) else ())
    for check in checks:
        with suppress(CannotRun):  # Reported when the check has its turn.
            columns |= {field.column for field in _fields(check, schema).values()}
    return columns


def _run(settings: CheckSettings, check: Check, table: ColumnCopy, folder: Path) -> tuple[str | None, Finding]:
    """The judged columns as the table spells them, and what was seen there."""
    fields: dict[str, Field] = {}
    types: dict[str, pa.DataType] = {}
    try:
        fields = _fields(check, table.schema)
        frames = Frames(check, table, fields, empty_is_null=_counts_csv_nulls(settings, check, table, fields))
        types = {name: surveyed.type for name, surveyed in frames.columns.items()}
        type_errors.refuse_type_error(settings, check, fields, types)
        finding = _way(check)(frames, folder)
        hint = "" if finding.passed else type_errors.hint(settings, check, fields, types)
        finding = replace(finding, seen=f"{finding.seen}.{hint}")
    except CannotRun as error:
        is_the_answer = isinstance(error, NoSuchField) and check.name == "expect_column_to_exist"
        finding = Finding(False, str(error), ran=is_the_answer)
    except (OSError, MemoryError, duckdb.IOException):
        raise
    except Exception as error:  # pandas and Great Expectations raise anything, as on values that they cannot compare.
        log.debug("%s could not run", check.name, exc_info=error)
        cause = shortened(" ".join(str(error).split()) or type(error).__name__, 300).rstrip(".")
        finding = Finding(False, f"{cause}. {type_errors.remedy(settings, fields, types)}", ran=False)
    return ", ".join(str(fields.get(name, name)) for name in check.columns) or None, finding


def _counts_csv_nulls(settings: CheckSettings, check: Check, table: ColumnCopy, fields: dict[str, Field]) -> bool:
    """CSV has no null but the empty cell, so without this a not-null check on its text could never break."""
    if not table.is_csv or not check.name.endswith(("_be_null", "_non_null_values_to_be_between")):
        return False
    field = fields[check.columns[0]]
    return is_text(field.type) and field.column != settings.output_column


def _result(check: Check, column: str | None, finding: Finding, snapshot: Table) -> CheckResult:
    detail = shortened(f"{check.expected}; {finding.seen}" if finding.ran else f"could not run: {finding.seen}", 1500)
    result = CheckResult(check.name, column, finding.passed, check.blocking or not finding.ran, None, detail)
    if finding.tally is None:
        return result
    first = tuple(FailingRow(row, snapshot.place(row), value) for row, value in finding.tally.first.items())
    return replace(result, unexpected_count=finding.tally.unexpected, first_rows=first)


def _failures(blamed: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Failure]]:
    for row, reasons in groupby(blamed, key=lambda pair: pair[0]):
        yield row, Failure(INVALID_INPUT, "; ".join(dict.fromkeys(reason for _, reason in reasons)))
