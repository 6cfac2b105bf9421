from typing import Annotated, Any

from prefect import flow
from pydantic import Field

from rowmill import tasks
from rowmill.flows.running import running
from rowmill.job import Job


@flow(name="infer-dataset", persist_result=False)
def infer_dataset(
    job: Job,
    limit: Annotated[int, Field(ge=1)] | None = None,
    fresh: bool = False,
    retry_invalid: bool = False,
) -> dict[str, Any]:
    """Run a model over every row of a dataset, check the result and publish it. Returns the manifest.

    Args:
        job: What to run.
        limit: Try only the first rows. Their answers are kept, and the output goes to <stem>.sample.<ext>.
        fresh: Ask everything again, and look up the model's newest commit.
        retry_invalid: Ask again for the stored answers that break output_schema.
    """
    with running(job, limit=limit, fresh=fresh, retry_invalid=retry_invalid) as run:
        snapshot = tasks.ingest(run)
        snapshot = tasks.check_input(run, snapshot)
        plan = tasks.plan(run, snapshot)
        tasks.infer(run, plan)
        merged = tasks.merge(run, snapshot, plan)
        tasks.check_output(run, merged)
        return tasks.publish(run, plan, merged)
