"""Runs a job's expectations over a table, each in the way that its kind allows."""

import heapq
import logging
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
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
from rowmill.validation import column_types, in_memory, query, row_wise, type_errors, uniqueness
from rowmill.validation.expectation import Check
from rowmill.validation.fields import CannotRun, Field, NoSuchField
from rowmill.validation.findings import Finding
from rowmill.validation.frames import Frames, find_fields
from rowmill.validation.pieces import Pieces
from rowmill.validation.results import CheckResult, FailingRow, shortened
from rowmill.validation.samples import needs_all_rows
from rowmill.validation.suites import Side, load_checks
from rowmill.validation.validator import Validator

log = logging.getLogger(__name__)
_NEED_NO_VALUES = (*in_memory.COLUMN_NAMES, *in_memory.ROW_COUNTS, query.EXPECTATION)
_COUNT_NULLS = (*row_wise.NULLS, "expect_column_proportion_of_non_null_values_to_be_between")


def refuse_bad_checks(settings: CheckSettings, output_schema: pa.Schema | None) -> None:
    load_checks(settings, "input")
    output_checks = load_checks(settings, "output")
    if output_schema is None:
        return
    for check in output_checks:
        try:
            fields = find_fields(check, output_schema)
            type_errors.refuse_type_error(settings, check, fields, {name: field.type for name, field in fields.items()})
        except CannotRun as error:
            raise BadJob(f"checks.output: {check.name} could not run on the output: {error}") from error


def run_checks(settings: CheckSettings, side: Side, table: Table) -> tuple[tuple[CheckResult, ...], Table]:
    """Each check's result, and the table with the rows that `on_invalid: mark` marked."""
    checks = load_checks(settings, side)
    may_mark = side == "input" and settings.checks.on_invalid == "mark"
    results, to_mark = [], []
    with scratch_folder(settings.scratch) as scratch, closing(Validator()) as validator:
        pieces = Pieces(table, _columns_read(checks, table.schema), scratch, skip_marked=side == "input")
        for number, check in enumerate(checks):
            folder = scratch / str(number)
            folder.mkdir()
            column, finding = _run_check(settings, check, pieces, validator, folder)
            result = _result(check, column, finding, table)
            if settings.is_sample and finding.ran and needs_all_rows(check, finding):
                result = result.not_judged()
            if may_mark and result.blocking and not result.passed and finding.unexpected and finding.unexpected.count:
                to_mark.append(zip(finding.unexpected.ids(), repeat(f"{column}: {check.expected}")))
                result = replace(result, blocking=False, detail=f"{result.detail} Their rows are marked as failed.")
            else:
                shutil.rmtree(folder)
            results.append(result)
        if to_mark:
            table = table.marked(_failures(heapq.merge(*to_mark)))
    return tuple(results), table


def _run_check(
    settings: CheckSettings, check: Check, pieces: Pieces, validator: Validator, folder: Path
) -> tuple[str | None, Finding]:
    """The checked columns as the table spells them, and what was seen there."""
    fields: dict[str, Field] = {}
    types: dict[str, pa.DataType] = {}
    try:
        fields = _fields_read(check, pieces.schema)
        frames = Frames(check, pieces, fields, empty_is_null=_empty_is_null(settings, check, pieces, fields))
        types = {name: column.type for name, column in frames.columns.items()}
        type_errors.refuse_type_error(settings, check, fields, types)
        finding = _dispatch(frames, validator, folder)
        hint = "" if finding.passed else type_errors.hint(settings, check, fields, types)
        finding = replace(finding, seen=f"{finding.seen}.{hint}")
    except CannotRun as error:
        is_the_answer = isinstance(error, NoSuchField) and check.name == "expect_column_to_exist"
        finding = Finding(passed=False, seen=str(error), ran=is_the_answer)
    except (OSError, MemoryError, duckdb.IOException):
        raise
    except Exception as error:  # pandas and Great Expectations raise anything, as on values that they cannot compare.
        log.debug("%s could not run", check.name, exc_info=error)
        cause = shortened(" ".join(str(error).split()) or type(error).__name__, 300).rstrip(".")
        finding = Finding(passed=False, seen=f"{cause}. {type_errors.remedy(settings, fields, types)}", ran=False)
    names = [str(fields.get(name, name)) for name in check.columns]
    return ", ".join(names) or None, finding


def _dispatch(frames: Frames, validator: Validator, folder: Path) -> Finding:
    check = frames.check
    # Not check.name: a LIKE expectation runs as a regular-expression one.
    name = check.expectation.expectation_type
    if name in row_wise.EXPECTATIONS:
        return row_wise.check_rows(frames, validator, folder)
    if name in row_wise.NULLS:
        return row_wise.check_nulls(frames, folder)
    if name in column_types.EXPECTATIONS:
        return row_wise.check_type(frames, folder)
    if name in uniqueness.EXPECTATIONS:
        return uniqueness.check_unique(frames, folder)
    if name == query.EXPECTATION:
        return query.check_query(check, frames.pieces, folder)
    if name in in_memory.ROW_COUNTS:
        return in_memory.check_row_count(frames, validator)
    if name in in_memory.COLUMN_NAMES:
        return in_memory.check_column_names(check, frames.pieces.schema, validator)
    return in_memory.check_columns(frames, validator, folder)


def _fields_read(check: Check, schema: pa.Schema) -> dict[str, Field]:
    fields = find_fields(check, schema)
    if not check.columns and check.name not in _NEED_NO_VALUES:
        # A user's own expectation about the table may read any column.
        fields |= {name: Field.find(name, schema) for name in schema.names}
    return fields


def _columns_read(checks: list[Check], schema: pa.Schema) -> set[str]:
    if any(check.name == query.EXPECTATION for check in checks):
        return set(schema.names)
    columns: set[str] = set()
    for check in checks:
        with suppress(CannotRun):  # Reported when the check has its turn.
            columns |= {field.column for field in _fields_read(check, schema).values()}
    return columns


def _empty_is_null(settings: CheckSettings, check: Check, pieces: Pieces, fields: dict[str, Field]) -> bool:
    """CSV has no null but the empty cell, so without this a not-null check on its text could never break."""
    if not pieces.is_csv or check.name not in _COUNT_NULLS:
        return False
    field = fields[check.columns[0]]
    return column_types.is_text(field.type) and field.column not in (settings.output_column, *settings.step_columns)


def _result(check: Check, column: str | None, finding: Finding, table: Table) -> CheckResult:
    detail = f"{check.expected}; {finding.seen}" if finding.ran else f"could not run: {finding.seen}"
    unexpected = finding.unexpected
    examples = unexpected.examples if unexpected else {}
    return CheckResult(
        name=check.name,
        column=column,
        passed=finding.passed,
        blocking=check.blocking or not finding.ran,
        unexpected_count=unexpected.count if unexpected else None,
        detail=shortened(detail, 1500),
        first_rows=tuple(FailingRow(row, table.place(row), value) for row, value in examples.items()),
    )


def _failures(reasons_by_row: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Failure]]:
    for row, pairs in groupby(reasons_by_row, key=lambda pair: pair[0]):
        reasons = dict.fromkeys(reason for _, reason in pairs)
        yield row, Failure(INVALID_INPUT, "; ".join(reasons))
