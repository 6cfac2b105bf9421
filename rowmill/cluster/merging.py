"""Joins answers to rows on the cluster: one task sorts the stored answers by shard, and one for each shard joins them.

A shard's keys lie in nearly all of the store's files, so if each task looked its own up, each would read them all.
"""

import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import sql
from rowmill.cluster.files import SharedFiles
from rowmill.cluster.planning import ShardedPlan
from rowmill.cluster.shard import Shard
from rowmill.cluster.sharded_table import ShardedTable
from rowmill.data import Table
from rowmill.data.sizes import spans
from rowmill.modes import Mode
from rowmill.modes.base import Observations
from rowmill.plan import Plan
from rowmill.steps import ModelStep
from rowmill.steps.counts import Counts
from rowmill.store import ModelCache

_BATCH_ROWS = 262_144
_BY_SHARD = """
    SELECT shard, usable.*
    FROM (SELECT DISTINCT key, shard FROM read_parquet($keys) ASOF JOIN shards ON row >= start) JOIN usable USING (key)
    ORDER BY shard, "at"
"""


class _Part(NamedTuple):
    """What one shard's task takes."""

    shard: Shard
    planned: Shard
    keys: dict[Path, str]
    answers: ModelCache


def merge(table: ShardedTable, plan: Plan, step: ModelStep) -> tuple[Table, Counts]:
    """The same rows and counts as `step.merge` gives."""
    assert isinstance(plan, ShardedPlan) and isinstance(step.planned, ShardedTable)
    workers, files = table.workers, table.workers.files
    mode, answers = workers.call(partial(_sort_answers, table, plan, step))
    failures = files.upload(step.assignment.failures.paths())
    parts = list(map(_Part, table.shards, step.planned.shards, plan.of_shards, answers))
    shards, counts, observed = zip(*workers.map(partial(_merge, files, step, plan, mode, failures), parts), strict=True)
    for observations in observed:
        mode.observed.add(observations)
    step.last_mode, total = mode, Counts.total(counts)
    total.warnings += mode.answer_warnings()
    return table.with_shards(shards), total


def _sort_answers(table: ShardedTable, plan: ShardedPlan, step: ModelStep) -> tuple[Mode, list[ModelCache]]:
    """The mode with its types settled, and for each shard a cache in the shared folder with only its answers."""
    files, index = table.workers.files, step.assignment.index
    files.restore(plan.of_all)
    index.select_plan(plan.folder)
    index.refresh()
    attempt = files.folder / uuid.uuid4().hex
    caches = [ModelCache(attempt / str(number)) for number in range(len(table.shards))]
    # A shard that a filter has emptied starts where the next one does.
    numbers = {start: number for number, start in enumerate(table.starts)}
    with sql.connect(plan.folder) as database:
        index.load(database, plan.wanted)
        database.register("shards", pa.table({"start": list(numbers), "shard": list(numbers.values())}))
        keys = {"keys": sql.literal_path(plan.folder / "keys.parquet")}
        for batch in database.sql(_BY_SHARD, params=keys).to_arrow_reader(_BATCH_ROWS):
            for number in pc.unique(batch["shard"]).to_pylist():
                own = batch.filter(pc.equal(batch["shard"], number))
                for low, high in spans(own["size"].to_numpy()):
                    caches[number].write(iter([index.as_stored(own[low:high])]))
    return step.settled_mode(table.schema, plan), caches


def _merge(
    files: SharedFiles, step: ModelStep, plan: Plan, mode: Mode, failures: dict[Path, str], part: _Part
) -> tuple[Shard, Counts, Observations]:
    files.restore(failures | part.keys)
    step.assignment = replace(step.assignment, cache=part.answers)
    merged, counts = step.merge_rows(part.shard.open(files, []), part.planned.open(files, []), plan, mode)
    return Shard.upload(merged, files), counts, mode.observed
