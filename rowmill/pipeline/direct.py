"""A whole run without Prefect. `flows/infer.py` has the same stages as tasks."""

from typing import Any

from rowmill.output.destination import Output
from rowmill.pipeline import stages
from rowmill.pipeline.cascading import run_cascade
from rowmill.pipeline.reporting import reporting
from rowmill.pipeline.run import Run
from rowmill.steps import ModelStep
from rowmill.steps.cascade import CascadeStep


def run_stages(run: Run) -> tuple[Output, dict[str, Any]]:
    """Returns the rows and the manifest."""
    with reporting(run):
        table = stages.ingest(run.input, run.wanted_columns, run.limit, run.scratch, run.where, run.workers)
        table = stages.check_input(table, run.input.name, run.steps, run.assembly, run.checks, run.destination)
        for step in run.steps:
            if isinstance(step, CascadeStep):
                table = stages.merge(table, run_cascade(stages, stages.infer, table, step), step)
            elif isinstance(step, ModelStep):
                plan = stages.plan(table, step)
                stages.infer(plan, step)
                table = stages.merge(table, plan, step)
            else:
                table = stages.transform(table, step)
        output = stages.assemble(table, run.assembly, run.destination)
        stages.check_output(output, run.checks, run.destination, run.recorder)
        return output, stages.publish(output, run.destination, run.recorder)
