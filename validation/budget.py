"""The failure budget. Every run checks it, so it loads neither Great Expectations nor pandas."""

from dataclasses import replace
from fractions import Fraction

from rowmill.data import Status, Table
from rowmill.job.settings import CheckSettings
from rowmill.validation.results import FIRST_ROWS, CheckResult, FailingRow, share, shortened

_ERROR_CHARACTERS = 300


def check_budget(settings: CheckSettings, output: Table) -> CheckResult:
    failed = answered = 0
    first: list[FailingRow] = []
    for partition in output.partitions([]):
        answered += len(partition) - len(partition.failures)
        for index, failure in partition.failures.items():
            if partition.status(index) is Status.FAILED:
                failed += 1
                if len(first) < FIRST_ROWS:
                    row = partition.ids[index]
                    first.append(FailingRow(row, output.place(row), shortened(str(failure), _ERROR_CHARACTERS)))
    fraction, failed_share = settings.checks.max_failed_fraction, output.failed_share()
    # Shares are compared, not rows: in floating point 0.29 * 100 is less than 29.
    passed = float(failed_share) <= fraction
    detail = f"{share(failed, output.rows, 'row')} failed; at most {100 * fraction:g}% may."
    is_of_the_output = failed_share == Fraction(failed, output.rows or 1)
    if not is_of_the_output:  # Steps have dropped rows, or made parts of them.
        detail = (
            f"{float(100 * failed_share):.3g}% of the rows failed on their way through the steps, and "
            f"{failed:,} of the output's {output.rows:,} show it; at most {100 * fraction:g}% may."
        )
    result = CheckResult(
        name="max_failed_fraction",
        column=None,
        passed=passed,
        blocking=True,
        unexpected_count=failed,
        detail=detail,
        first_rows=tuple(first),
    )
    if not settings.is_sample:
        return result
    if (failed_share == 1 or (failed and not answered and is_of_the_output)) and fraction < 1:
        return replace(result, passed=False, detail=f"No row of the sample has an answer: {detail}")
    return result.not_judged()
