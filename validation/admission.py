"""All that an input must pass before a model loads."""

from rowmill.datasets import Snapshot
from rowmill.errors import InputRefused
from rowmill.output.columns import output_schema
from rowmill.output.formatters import load_formatter
from rowmill.run import Run
from rowmill.secrets import redact
from rowmill.validation.checks import check_input, validate_checks
from rowmill.validation.results import Verdict


def judge_input(run: Run, snapshot: Snapshot) -> tuple[Verdict, Snapshot]:
    """Also tries what only the later stages use, so that a typo there costs no GPU time."""
    mode = run.mode(snapshot.schema)
    load_formatter(mode)
    validate_checks(run.job, output_schema(run.job, mode))
    return check_input(run.job, snapshot)


def refuse_unless_passed(run: Run, verdict: Verdict) -> None:
    if not verdict.passed:
        raise InputRefused(
            f"{redact(run.job.input)} breaks its checks, so no model was loaded.\n{verdict.describe()}\n"
            "Fix the input, or set checks.on_invalid to mark to fail only the rows that break a check."
        )
