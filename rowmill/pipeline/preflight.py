"""All that an input must pass before a model loads."""

from rowmill._util.secrets import redact
from rowmill.data import Table
from rowmill.errors import InputRefused
from rowmill.job.split import check_settings
from rowmill.output.columns import output_schema
from rowmill.output.formatters import load_formatter
from rowmill.pipeline.run import Run
from rowmill.validation.checks import check_input, validate_checks
from rowmill.validation.results import Verdict


def judge_input(run: Run, snapshot: Table) -> tuple[Verdict, Table]:
    """Also tries what only the later stages use, so that a typo there costs no GPU time."""
    mode = run.mode(snapshot.schema)
    load_formatter(mode)
    validate_checks(check_settings(run.job), output_schema(run.job, mode))
    return check_input(check_settings(run.job), snapshot)


def refuse_unless_passed(run: Run, verdict: Verdict) -> None:
    if not verdict.passed:
        raise InputRefused(
            f"{redact(run.job.input)} breaks its checks, so no model was loaded.\n{verdict.describe()}\n"
            "Fix the input, or set checks.on_invalid to mark to fail only the rows that break a check."
        )
