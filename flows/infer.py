import datetime
from dataclasses import replace
from typing import Annotated, Any, cast

from prefect import flow, get_run_logger
from prefect.states import Completed
from pydantic import Field

from rowmill import tasks
from rowmill.errors import Pending
from rowmill.flows.approval import require_ui, wait_for_approval
from rowmill.flows.form import JobForm
from rowmill.flows.lifeline import lifeline
from rowmill.flows.running import running
from rowmill.job.job import Job
from rowmill.pipeline.cascading import run_cascade
from rowmill.pipeline.options import RunOptions
from rowmill.report.summary import summary
from rowmill.steps import ModelStep
from rowmill.steps.cascade import CascadeStep


def _stages(job: Job, options: RunOptions, day: datetime.date | None) -> dict[str, Any]:
    with running(job, options, day) as run:
        table = tasks.ingest(run.input, run.wanted_columns, run.limit, run.scratch, run.where, run.workers)
        table = tasks.check_input(table, run.input.name, run.steps, run.assembly, run.checks, run.destination)
        for step in run.steps:
            if isinstance(step, CascadeStep):
                table = tasks.merge(table, run_cascade(tasks, tasks.infer, table, step), step)
            elif isinstance(step, ModelStep):
                plan = tasks.plan(table, step)
                tasks.infer(plan, step)
                table = tasks.merge(table, plan, step)
            else:
                table = tasks.transform(table, step)
        output = tasks.assemble(table, run.assembly, run.destination)
        tasks.check_output(output, run.checks, run.destination, run.recorder)
        manifest = tasks.publish(output, run.destination, run.recorder)
        get_run_logger().info("%s", summary(manifest))
        return manifest


@flow(name="infer-dataset", persist_result=False, description="Run a model over every row of a dataset.")
def infer_dataset(
    job: JobForm,
    limit: Annotated[int, Field(ge=1)] | None = None,
    fresh: bool = False,
    retry_invalid: bool = False,
    approve_after: Annotated[int, Field(ge=1)] | None = None,
    date: datetime.date | None = None,
    wait: bool = True,
) -> dict[str, Any]:
    """Run a model over every row of a dataset, check the result and publish it. Returns the manifest.

    Args:
        job: What to run.
        limit: Try only the first rows. Their answers are kept, and the output goes to a .sample file.
        fresh: Ask everything again, and look up the model's newest commit.
        retry_invalid: Ask again for the stored answers that break output_schema.
        approve_after: Run this many rows as a sample, then pause until someone presses Resume.
        date: What {date} in input and output stands for. Default: the day on which the run was due.
        wait: Wait for a provider's batches. If not, the run ends as Waiting, and a later one collects them.
    """
    options = RunOptions(limit, fresh, retry_invalid, wait=wait)
    try:
        with lifeline():
            if approve_after:
                require_ui()
                wait_for_approval(_stages(job, replace(options, limit=approve_after), date))
            return _stages(job, options, date)
    except Pending as pending:
        get_run_logger().info("%s", pending)
        # Prefect gives a caller the state's data.
        return cast(dict[str, Any], Completed(name="Waiting", message=str(pending), data=pending.manifest))
