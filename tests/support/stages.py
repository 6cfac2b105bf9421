"""A run's stages without Prefect around them, for tests that need hundreds of runs."""

import asyncio

from rowmill import data as datasets
from rowmill._util.scratch import scratch_folder
from rowmill.executors import Runner
from rowmill.executors.loop import run_until_signal
from rowmill.job.split import input_settings
from rowmill.output.merge import merge
from rowmill.pipeline.run import Run
from rowmill.plan import make_plan
from rowmill.store.compaction import compact
from rowmill.store.gc_roots import release_older


def run_stages(job, **options):
    """Returns the merged rows."""
    with scratch_folder(job.scratch) as scratch:
        run = Run.prepare(job, scratch, **options)
        snapshot = datasets.ingest(input_settings(job), run.folder("input"))
        plan = make_plan(run, snapshot)

        async def ask():
            async with Runner(run, plan) as runner:
                if plan.probe:
                    await runner.probe(plan.probe)
                await asyncio.gather(*map(runner.ask, plan.chunks))

        run_until_signal(ask())
        table, _ = merge(run, snapshot, plan)
        release_older(run.store, run.claimant, plan.digest)
        compact(run.cache)
        return [row for batch in table.partitions() for row in batch.records()]
