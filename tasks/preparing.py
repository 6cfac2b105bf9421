"""The stages before the model: none of them loads it."""

import logging
from dataclasses import asdict

from rowmill import datasets, validation
from rowmill.datasets import Snapshot
from rowmill.errors import InputRefused
from rowmill.modes.prompt import wanted_columns
from rowmill.output.columns import output_schema
from rowmill.output.formatters import load_formatter
from rowmill.output.record import Record
from rowmill.plan import Plan, make_plan
from rowmill.run import Run
from rowmill.secrets import redact
from rowmill.tasks.stage import stage

log = logging.getLogger(__name__)


@stage
def ingest(run: Run) -> Snapshot:
    snapshot = datasets.ingest(run.job, run.folder("input"), limit=run.limit, columns=wanted_columns(run.job))
    Record(run).add(input={"path": redact(run.job.input), "files": snapshot.files, "sha256": snapshot.digest})
    return snapshot


@stage
def check_input(run: Run, snapshot: Snapshot) -> Snapshot:
    mode = run.mode(snapshot.schema)
    load_formatter(mode)
    validation.validate_checks(run.job, output_schema(run.job, mode))
    verdict, snapshot = validation.check_input(run.job, snapshot)
    record_verdict(run, "input", verdict)
    if not verdict.passed:
        raise InputRefused(
            f"{redact(run.job.input)} breaks its checks, so no model was loaded.\n{verdict.describe()}\n"
            "Fix the input, or set checks.on_invalid to mark to fail only the rows that break a check."
        )
    return snapshot


@stage
def plan(run: Run, snapshot: Snapshot) -> Plan:
    made = make_plan(run, snapshot)
    log.info("%s", made.describe())
    return made


def record_verdict(run: Run, side: str, verdict: validation.Verdict) -> None:
    Record(run).add(checks={side: [asdict(result) for result in verdict.results]})
    if verdict.passed and not all(result.passed for result in verdict.results):
        log.warning("The %s breaks checks that do not block:\n%s", side, verdict.describe())
