"""The stages before the model: none of them loads it."""

import logging
from dataclasses import asdict

from rowmill import data as datasets
from rowmill import validation
from rowmill._util.secrets import redact
from rowmill.data import Table
from rowmill.job.split import input_settings
from rowmill.modes.prompt import wanted_columns
from rowmill.pipeline.manifest import Record
from rowmill.pipeline.preflight import judge_input, refuse_unless_passed
from rowmill.pipeline.run import Run
from rowmill.plan import Plan, make_plan
from rowmill.tasks.stage import stage

log = logging.getLogger(__name__)


@stage
def ingest(run: Run) -> Table:
    snapshot = datasets.ingest(
        input_settings(run.job), run.folder("input"), limit=run.limit, columns=wanted_columns(run.job)
    )
    Record(run).add(input={"path": redact(run.job.input), "files": snapshot.files, "sha256": snapshot.digest})
    return snapshot


@stage
def check_input(run: Run, snapshot: Table) -> Table:
    verdict, snapshot = judge_input(run, snapshot)
    record_verdict(run, "input", verdict)
    refuse_unless_passed(run, verdict)
    return snapshot


@stage
def plan(run: Run, snapshot: Table) -> Plan:
    made = make_plan(run, snapshot)
    log.info("%s", made.describe())
    return made


def record_verdict(run: Run, side: str, verdict: validation.Verdict) -> None:
    Record(run).add(checks={side: [asdict(result) for result in verdict.results]})
    if verdict.passed and not all(result.passed for result in verdict.results):
        log.warning("The %s breaks checks that do not block:\n%s", side, verdict.describe())
