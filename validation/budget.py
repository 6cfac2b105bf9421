"""The failure budget. Every run checks it, so it loads neither Great Expectations nor pandas."""

from fractions import Fraction

from rowmill.datasets import Snapshot
from rowmill.job import Job
from rowmill.validation.results import FIRST_ROWS, CheckResult, FailingRow, share, shortened

_ERROR_CHARACTERS = 300


def check_budget(job: Job, output: Snapshot) -> CheckResult:
    column = f"{job.output_column}_error"
    failed = 0
    first: list[FailingRow] = []
    for batch in output.batches([column]):
        errors = batch.arrow().column(column)
        if errors.null_count == len(errors):
            continue
        for row, error in enumerate(errors.to_pylist(), batch.start):
            if error is not None and not error.startswith("empty:"):
                failed += 1
                if len(first) < FIRST_ROWS:
                    first.append(FailingRow(row, output.place(row), shortened(error, _ERROR_CHARACTERS)))
    fraction = job.checks.max_failed_fraction
    # In floating point 0.29 * 100 is less than 29.
    passed = failed <= Fraction(str(fraction)) * output.rows or failed / output.rows == fraction
    detail = f"{share(failed, output.rows, 'row')} failed; at most {100 * fraction:g}% may."
    return CheckResult("max_failed_fraction", None, passed, True, failed, detail, tuple(first))
