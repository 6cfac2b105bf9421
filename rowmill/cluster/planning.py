"""Plans a model step on the cluster: a task renders each shard, and one more orders the requests of all."""

import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill.cluster.files import SharedFiles
from rowmill.cluster.shard import Shard
from rowmill.cluster.sharded_table import ShardedTable
from rowmill.data import Table
from rowmill.executors.ray.chunk_files import share_chunks
from rowmill.modes import Mode
from rowmill.modes.base import Observations
from rowmill.plan import Plan
from rowmill.plan.keys import key_prefix
from rowmill.plan.render import Rendered, render_table
from rowmill.plan.tag_search import choose_tag
from rowmill.steps import ModelStep
from rowmill.steps.servers import Servers
from rowmill.store.ledger import Ledger

_BATCH_ROWS = 65_536
_BY_ROW = ("keys.parquet", "unasked.parquet")


@dataclass(frozen=True, kw_only=True)
class ShardedPlan(Plan):
    """Its chunks and its other files are in the shared folder. These are as `SharedFiles.restore` takes them."""

    of_shards: tuple[dict[Path, str], ...] = field(repr=False)
    """For each shard, the plan's keys and unasked rows, with the shard's own row ids."""
    of_all: dict[Path, str] = field(repr=False)
    """The keys of all rows, and the index's notes."""


class _RenderedShard(NamedTuple):
    planned: Shard
    totals: Rendered
    names: dict[str, str]
    """The shared name of each of its files."""
    observed: Observations


def plan(table: ShardedTable, step: ModelStep) -> Plan:
    """The same plan as `step.plan` gives."""
    workers, tags = table.workers, step.ledger.tags
    images = replace(step.settings.images, saved_in=(workers.files.folder / "media").url)
    step.settings = replace(step.settings, images=images)
    if tags.chosen is None:
        tags.chosen = workers.call(partial(_tag, table, step)) if tags.candidates else tags.current
    prefix = key_prefix(step.mode(table.schema), tags.chosen)
    rendered = workers.map(partial(_render, workers.files, step, prefix), table.shards)
    step.planned = planned = table.with_shards([shard.planned for shard in rendered])
    made, step.servers, ledger = workers.call(partial(_order, planned, step, rendered))
    step.ledger.catch_up_with(ledger)
    return made


def _tag(table: ShardedTable, step: ModelStep) -> str:
    mode, scratch = step.mode(table.schema), table.workers.files.scratch
    return choose_tag(table, mode, step.assignment.index, step.ledger.tags, scratch)


def _render(files: SharedFiles, step: ModelStep, prefix: bytes, shard: Shard) -> _RenderedShard:
    rows, mode, folder = step.rows_to_ask(shard.open(files)), step.mode(shard.schema), files.scratch / "rendered"
    folder.mkdir()
    totals = render_table(rows, mode, prefix, folder)
    names = {path.name: name for path, name in files.upload(folder.iterdir()).items()}
    return _RenderedShard(Shard.upload(rows, files), totals, names, mode.observed)


def _order(table: ShardedTable, step: ModelStep, shards: list[_RenderedShard]) -> tuple[Plan, Servers | None, Ledger]:
    files = table.workers.files
    made = step.plan_rows(table, partial(_joined, files, shards, table.starts))
    made = share_chunks(made, files.folder)
    pieces = zip(*(_split_by_shard(made.folder / name, table) for name in _BY_ROW), strict=True)
    of_shards = tuple({made.folder / path.name: name for path, name in files.upload(own).items()} for own in pieces)
    of_all = files.upload([made.folder / "keys.parquet", *step.assignment.index.notes.iterdir()])
    return ShardedPlan(**vars(made), of_shards=of_shards, of_all=of_all), step.servers, step.ledger


def _joined(
    files: SharedFiles,
    shards: list[_RenderedShard],
    starts: list[int],
    table: Table,
    mode: Mode,
    prefix: bytes,
    folder: Path,
) -> Rendered:
    """What `render_table` would have given for the whole table."""
    whole, writers = Rendered(folder), dict[str, pq.ParquetWriter]()
    with (folder / "bodies").open("wb") as bodies:
        for shard, start in zip(shards, starts, strict=True):
            files.download(shard.names.values())
            paths = {file: files.path_of(name) for file, name in shard.names.items()}
            for name in ("requests.parquet", "unasked.parquet"):
                with pq.ParquetFile(paths[name]) as part:
                    if name not in writers:
                        writers[name] = pq.ParquetWriter(folder / name, part.schema_arrow, **sql.PARQUET_TO_SORT)
                    for batch in part.iter_batches(_BATCH_ROWS):
                        writers[name].write_batch(_shifted(batch, row=start, body_at=bodies.tell()))
            with paths["bodies"].open("rb") as own:
                shutil.copyfileobj(own, bodies)
            for path in paths.values():
                path.unlink()
            whole.add(shard.totals, start)
            mode.observed.add(shard.observed)
    for writer in writers.values():
        writer.close()
    return whole


def _split_by_shard(path: Path, table: ShardedTable) -> list[Path]:
    """A file of the same name for each shard, in a folder of its own."""
    starts, pieces, writers = table.starts, [], []
    with pq.ParquetFile(path) as whole:
        for number in range(len(starts)):
            pieces.append(path.parent / f"shard-{number}" / path.name)
            pieces[-1].parent.mkdir(exist_ok=True)
            writers.append(pq.ParquetWriter(pieces[-1], whole.schema_arrow, **sql.PARQUET_TO_SORT))
        for batch in whole.iter_batches(16 * _BATCH_ROWS):
            batch = batch.sort_by("row")
            edges = [*np.searchsorted(batch["row"].to_numpy(), starts).tolist(), len(batch)]
            for writer, start, low, high in zip(writers, starts, edges, edges[1:], strict=False):
                if high > low:
                    writer.write_batch(_shifted(batch[low:high], row=-start))
    for writer in writers:
        writer.close()
    return pieces


def _shifted(batch: pa.RecordBatch, **amounts: int) -> pa.RecordBatch:
    """Adds to those of these columns that it has."""
    columns = [pc.add(batch[name], amounts[name]) if name in amounts else batch[name] for name in batch.schema.names]
    return pa.record_batch(columns, schema=batch.schema)
