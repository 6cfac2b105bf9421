"""A run's stages without Prefect around them, for tests that need hundreds of runs."""

import asyncio

from rowmill import datasets
from rowmill.infer import Runner
from rowmill.infer.loop import run_until_signal
from rowmill.output.merge import merge
from rowmill.plan import make_plan
from rowmill.run import Run
from rowmill.scratch import scratch_folder
from rowmill.store.claims import release_older
from rowmill.store.folding import fold


def run_stages(job, **options):
    """Returns the merged rows."""
    with scratch_folder(job.scratch) as scratch:
        run = Run.prepare(job, scratch, **options)
        snapshot = datasets.ingest(job, run.folder("input"))
        plan = make_plan(run, snapshot)

        async def ask():
            async with Runner(run, plan) as runner:
                if plan.probe:
                    await runner.probe(plan.probe)
                await asyncio.gather(*map(runner.ask, plan.chunks))

        run_until_signal(ask())
        table, _ = merge(run, snapshot, plan)
        release_older(run.store, run.claimant, plan.digest)
        fold(run.shelf)
        return [row for batch in table.batches() for row in batch.records()]
