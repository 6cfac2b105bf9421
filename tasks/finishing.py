"""The stages after the model: changing any of them never calls it."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from rowmill import data as datasets
from rowmill import validation
from rowmill.data import Table
from rowmill.errors import OutputRejected
from rowmill.job.split import check_settings
from rowmill.output import merge as merging
from rowmill.output import publish as publishing
from rowmill.output.formatters import formatted
from rowmill.pipeline.manifest import Record
from rowmill.pipeline.run import Run
from rowmill.plan import Plan
from rowmill.report import UNPUBLISHED_REPORT, survey
from rowmill.store.compaction import compact
from rowmill.store.gc_roots import release_older
from rowmill.store.tags import Tags
from rowmill.tasks.preparing import record_verdict
from rowmill.tasks.stage import stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merged:
    table: Table
    """The input's columns and the added ones, which is what the checks see."""
    files: tuple[str, ...]
    """The output as it will be published."""


@stage
def merge(run: Run, snapshot: Table, plan: Plan) -> Merged:
    table, counts = merging.merge(run, snapshot, plan)
    Record(run).add(**asdict(counts))
    mode = run.mode(snapshot.schema)
    try:
        Record(run).add(_survey=survey(table, mode.columns or snapshot.schema.names, run.job.output_column))
    except Exception as error:  # No value in a row may cost the run for the sake of its report.
        log.warning("The report will lack its sample rows: %s", error)
    records, targets = formatted(table, mode, run.folder("formatted")), run.targets
    exported = datasets.export(
        records, run.folder("output"), targets.format, run.job.output_options, parts=targets.is_folder
    )
    Record(run).add(output={"neutralised_cells": exported.neutralised})
    return Merged(table, exported.files)


@stage
def check_output(run: Run, merged: Merged) -> None:
    verdict = validation.check_output(check_settings(run.job), merged.table)
    record_verdict(run, "output", verdict)
    if not verdict.passed:
        aside = run.targets.variant("rejected")
        Record(run).add(report=run.targets.beside(UNPUBLISHED_REPORT).url)
        publishing.publish(merged.files, aside, Record(run).manifest("rejected"))
        compact(run.cache)
        raise OutputRejected(
            f"{run.targets.output} was not published, because it breaks its checks.\n{verdict.describe()}\n"
            f"It is kept in {aside.output}. Fix the job or its checks and run again: stored answers are not paid twice."
        )


@stage
def publish(run: Run, plan_digest: str, merged: Merged) -> dict[str, Any]:
    manifest = publishing.publish(merged.files, run.targets, Record(run).manifest("published"))
    if run.limit is None:
        Tags(run.store, run.lineage).finish(run.tag)
    publishing.withdraw(run.targets.variant("rejected"))
    release_older(run.store, run.claimant, plan_digest)
    compact(run.cache)
    return manifest
