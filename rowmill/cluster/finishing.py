"""Writes the output's files on the cluster, and brings them to the machine that publishes them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from rowmill.cluster.files import SharedFiles
from rowmill.cluster.shard import Shard
from rowmill.cluster.sharded_table import ShardedTable
from rowmill.cluster.workers import Workers
from rowmill.data import Table
from rowmill.modes import Mode
from rowmill.output.destination import Destination, Output
from rowmill.output.formatters import has_users_formatter
from rowmill.output.targets import Targets

T = TypeVar("T")


def prepare_output(whole: Table, published: Table, mode: Mode | None, destination: Destination) -> Output:
    """See `Destination.prepare`. For a sharded table, the output's files are names in the shared folder."""
    if not isinstance(whole, ShardedTable):
        return destination.prepare(whole, published, mode)
    workers, settings = whole.workers, destination.settings
    # A node may have another file at the formatter's path, and may lack what that file reads.
    needs_the_driver = has_users_formatter(settings) and not callable(settings.formatter)
    call = workers.call_here if needs_the_driver else workers.call
    return call(partial(_prepare, workers, whole, published, mode, destination))


def with_files(output: Output, targets: Targets, publish: Callable[[Output], T]) -> T:
    """Calls it with an output whose files are local. Nodes are trusted to reach only the store's kind of bucket."""
    if not isinstance(output.table, ShardedTable):
        return publish(output)
    workers = output.table.workers
    is_in_the_bucket = targets.format != "sql" and targets.output.fs.protocol == workers.files.folder.fs.protocol
    call = workers.call if is_in_the_bucket else workers.call_here
    return call(partial(_with_local_files, workers.files, output, publish))


def _prepare(workers: Workers, whole: Table, published: Table, mode: Mode | None, destination: Destination) -> Output:
    output = destination.prepare(whole, published, mode)
    if not isinstance(output.records, ShardedTable):  # A formatter made them.
        shard = Shard.upload(output.records, workers.files)
        output = replace(output, records=ShardedTable.of([shard], workers, whole.digest, whole.files))
    return replace(output, files=tuple(workers.files.upload(map(Path, output.files)).values()))


def _with_local_files(files: SharedFiles, output: Output, publish: Callable[[Output], T]) -> T:
    files.download(output.files)
    return publish(replace(output, files=tuple(str(files.path_of(name)) for name in output.files)))
