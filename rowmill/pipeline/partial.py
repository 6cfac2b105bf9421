"""The answers so far: a run that takes what the store has, and asks nothing."""

from dataclasses import replace
from typing import Any

from rowmill.data import would_read
from rowmill.errors import BadJob
from rowmill.job.job import Job
from rowmill.pipeline import events, stages
from rowmill.pipeline.cascading import run_cascade
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from rowmill.report.page import REPORT
from rowmill.steps import ModelStep
from rowmill.steps.cascade import CascadeStep


def export_partial(job: Job, options: RunOptions) -> dict[str, Any]:
    """Writes `<stem>.partial.<ext>` without judging it, and returns its manifest. It changes nothing in the store."""
    with open_run(job, replace(options, read_only=True)) as run, events.listening(run.recorder.record):
        assert run.destination.targets is not None
        targets = run.destination.targets.variant("partial")
        if would_read(run.input, targets.example_file):
            raise BadJob(f"{targets.output} would be read as input. Put the output somewhere else.")
        table = stages.ingest(run.input, run.wanted_columns, run.limit, run.scratch, run.where)
        table = stages.check_input(table, run.input.name, run.steps, run.assembly, run.checks, run.destination)
        for step in run.steps:
            if isinstance(step, CascadeStep):
                table = stages.merge(table, run_cascade(stages, lambda plan, step: None, table, step), step)
            elif isinstance(step, ModelStep):
                table = stages.merge(table, stages.plan(table, step), step)
            else:
                table = stages.transform(table, step)
        output = stages.assemble(table, run.assembly, run.destination)
        run.recorder.manifest.report, run.recorder.manifest.unanswered = None, run.recorder.unanswered
        return stages.write_output(output, targets, targets.beside(REPORT), run.recorder, "partial")
