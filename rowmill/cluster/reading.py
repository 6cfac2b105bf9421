"""Reads the input on the cluster: a task for each run of its files, and then one for each that is too large a shard."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

import pyarrow as pa

from rowmill import data
from rowmill.cluster.files import SharedFiles
from rowmill.cluster.shard import Shard
from rowmill.cluster.sharded_table import ShardedTable
from rowmill.cluster.workers import Workers
from rowmill.data.connectors import table_input
from rowmill.data.cutting import cut_table
from rowmill.data.data_files import add_data_files, combined_digest
from rowmill.data.declared import check_type_names, declare, declared_schema
from rowmill.data.file_kinds import ROW_FOR_EACH_FILE
from rowmill.data.file_rows import add_each_file
from rowmill.data.ingest import could_be_prose, files_to_read
from rowmill.data.input_files import InputFiles
from rowmill.data.refusals import refuse_too_wide
from rowmill.data.schema import Columns
from rowmill.data.table_writer import TableWriter
from rowmill.errors import InputRefused
from rowmill.job.settings import InputSettings

log = logging.getLogger(__name__)

LEAST_SHARD_ROWS = 50_000
"""A task on fewer would spend its time on starting."""


class _Read(NamedTuple):
    shard: Shard
    columns: Columns
    digests: list[str]


def ingest(workers: Workers, settings: InputSettings, columns: Sequence[str]) -> ShardedTable:
    """The same rows, types and refusals as `data.ingest` gives."""
    check_type_names(settings.schema)
    most_shards = workers.most_shards()
    table, to_declare = _read_in_parts(workers, settings, [*columns, *settings.schema], most_shards), pa.schema([])
    if table is None:
        table = _read_in_one_task(workers, settings, columns)
    elif settings.schema:
        to_declare = workers.call(partial(declared_schema, table, settings))
    rows = max(LEAST_SHARD_ROWS, ceil(table.rows / most_shards))
    unfinished = [shard for shard in table.shards if to_declare or shard.table.rows > 2 * rows]
    pieces = workers.map(partial(_declare_and_cut, workers.files, settings, to_declare, rows), unfinished)
    finished = {shard.table.folder: own for shard, own in zip(unfinished, pieces, strict=True)}
    return table.with_shards([piece for shard in table.shards for piece in finished.get(shard.table.folder, [shard])])


def _read_in_one_task(workers: Workers, settings: InputSettings, columns: Sequence[str]) -> ShardedTable:
    read = partial(_read_whole, workers, settings, columns)
    try:
        return workers.call(read)
    except InputRefused as refusal:
        if not table_input(settings):
            raise
        on_the_node = str(refusal)
    table = workers.call_here(read)  # Delta Lake does not tell a node's lack of access from a damaged table.
    log.warning("A Ray node could not read the input, so this machine did: %s", on_the_node)
    return table


def _read_whole(workers: Workers, settings: InputSettings, columns: Sequence[str]) -> ShardedTable:
    table = data.ingest(settings, workers.files.scratch, columns=columns)
    shard = Shard.upload(table, workers.files)
    return replace(ShardedTable.of([shard], workers, table.digest, table.files), version=table.version)


def _read_in_parts(workers: Workers, settings: InputSettings, wanted: list[str], most: int) -> ShardedTable | None:
    """None for an input that one task must read: a single file, a table, or files that give no rows or may be prose."""
    if table_input(settings):
        return None
    found = files_to_read(settings)
    if len(found.files) < 2 or could_be_prose(found):
        return None
    size = ceil(len(found.files) / most)
    parts = [replace(found, files=found.files[start : start + size]) for start in range(0, len(found.files), size)]
    read = partial(_read, workers.files, settings, wanted)
    columns, shards, digests = Columns(), [], []
    for part, outcome in zip(parts, workers.map(partial(read, None), parts), strict=True):
        if len(columns) and not _reads_the_same_after(columns, outcome):
            outcome = workers.call(partial(read, columns, part))
        if isinstance(outcome, InputRefused):
            raise outcome
        columns.see_columns(outcome.columns)
        refuse_too_wide(columns, str(part.files[-1]))
        shards.append(outcome.shard)
        digests += outcome.digests
    schema = columns.schema()
    shards = [replace(shard, schema=schema, stored_schema=schema) for shard in shards if shard.table.rows]
    return ShardedTable.of(shards, workers, combined_digest(digests), len(digests)) if shards else None


def _read(
    files: SharedFiles, settings: InputSettings, wanted: list[str], earlier: Columns | None, part: InputFiles
) -> _Read | InputRefused:
    """`earlier` are the columns of the files before these."""
    with TableWriter(files.scratch) as writer:
        writer.columns = writer.columns if earlier is None else earlier
        try:
            if part.format in ROW_FOR_EACH_FILE:
                digests = add_each_file(writer, part, settings)
            else:
                digests, _ = add_data_files(writer, part, settings, None, wanted)
        except InputRefused as refusal:
            return refusal
        return _Read(Shard.upload(writer.finish(digest=""), files), writer.columns, digests)


def _reads_the_same_after(earlier: Columns, outcome: _Read | InputRefused) -> bool:
    """Earlier files decide how a later one's columns are spelled, and whether its first line can be a header."""
    return not isinstance(outcome, InputRefused) and all(name in earlier for name in outcome.shard.schema.names)


def _declare_and_cut(
    files: SharedFiles, settings: InputSettings, to_declare: pa.Schema, rows: int, shard: Shard
) -> list[Shard]:
    table = declare(shard.open(files), settings, to_declare)
    return [Shard.upload(piece, files) for piece in cut_table(table, rows, files.scratch)]
