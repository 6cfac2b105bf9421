"""Joins answers to rows on the cluster: a task for each shard looks its own keys up in the store."""

from functools import partial
from pathlib import Path

import pyarrow as pa

from rowmill.cluster.files import SharedFiles
from rowmill.cluster.planning import ShardedPlan
from rowmill.cluster.shard import Shard
from rowmill.cluster.sharded_table import ShardedTable
from rowmill.data import Table
from rowmill.modes import Mode
from rowmill.modes.base import Observations
from rowmill.plan import Plan
from rowmill.steps import ModelStep
from rowmill.steps.counts import Counts


def merge(table: ShardedTable, plan: Plan, step: ModelStep) -> tuple[Table, Counts]:
    """The same rows and counts as `step.merge` gives."""
    assert isinstance(plan, ShardedPlan) and isinstance(step.planned, ShardedTable)
    workers, files, mode = table.workers, table.workers.files, step.mode(table.schema)
    if mode.has_open_types:
        mode = workers.call(partial(_settled, files, step, plan, table.schema))
    for_all = plan.notes | files.upload(step.assignment.failures.paths())
    parts = list(zip(table.shards, step.planned.shards, plan.of_shards, strict=True))
    shards, counts, observed = zip(*workers.map(partial(_merge, files, step, plan, mode, for_all), parts), strict=True)
    for observations in observed:
        mode.observed.add(observations)
    step.last_mode, total = mode, Counts.total(counts)
    total.warnings += mode.answer_warnings()
    return table.with_shards(shards), total


def _settled(files: SharedFiles, step: ModelStep, plan: ShardedPlan, schema: pa.Schema) -> Mode:
    files.restore(plan.all_keys | plan.notes)
    return step.settled_mode(schema, plan)


def _merge(
    files: SharedFiles,
    step: ModelStep,
    plan: Plan,
    mode: Mode,
    for_all: dict[Path, str],
    part: tuple[Shard, Shard, dict[Path, str]],
) -> tuple[Shard, Counts, Observations]:
    shard, planned, keys = part
    files.restore(for_all | keys)
    merged, counts = step.merge_rows(shard.open(files, []), planned.open(files, []), plan, mode)
    return Shard.upload(merged, files), counts, mode.observed
