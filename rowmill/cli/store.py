"""`rowmill store`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

import click
from pydantic import ByteSize, TypeAdapter

from rowmill._util.humanize import count
from rowmill.cli.console import Console
from rowmill.errors import BadJob
from rowmill.job.job import Job

if TYPE_CHECKING:
    from rowmill.store.pruning import Inventory

_which = click.argument("where", metavar="[STORE or JOB.yaml]", default=".rowmill")


@click.group()
def store() -> None:
    """Show and bound a store of answers."""


@store.command()
@_which
def info(where: str) -> None:
    """Show what a store holds for each model."""
    with _inventory(where) as inventory:
        for contents in inventory.contents:
            newest = datetime.fromtimestamp(contents.newest / 1e6) if contents.newest else None
            click.echo(contents.cache.folder.name)
            click.echo(
                f"  {count(contents.answers, 'answer')} in {count(contents.files, 'file')}, {_size(contents.bytes)}"
                + (f", the newest from {newest:%Y-%m-%d %H:%M}" if newest else "")
            )
            used = contents.answers - contents.unused
            click.echo(f"  {used:,} used by {count(contents.outputs, 'output')}, {contents.unused:,} unused")
            for name in contents.damaged:
                click.echo(f"  damaged: {name}")
        total = sum(contents.bytes for contents in inventory.contents)
        click.echo(
            f"{count(sum(contents.answers for contents in inventory.contents), 'answer')}, {_size(total)} in all."
        )


@store.command()
@_which
@click.option("--older-than", type=click.FloatRange(0), default=7, metavar="DAYS", help="Spare younger ones (7).")
@click.option("--max-size", metavar="SIZE", help="Also remove younger unused ones until the store fits, as in 20GB.")
@click.option("--forget-after", type=click.FloatRange(0), metavar="DAYS", help="Ignore outputs not run for this long.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def prune(where: str, older_than: float, max_size: str | None, forget_after: float | None, dry_run: bool) -> None:
    """Remove damaged files, and the answers that no output's latest run uses."""
    try:
        max_bytes = None if max_size is None else int(TypeAdapter(ByteSize).validate_python(max_size))
    except ValueError:
        raise BadJob(f"--max-size: {max_size} is not a size. Write one as 500MB or 20GB.") from None
    with _inventory(where, forget_after) as inventory:
        pruned = inventory.prune(older_than, max_bytes, dry_run=dry_run)
    click.echo(
        f"{'Would remove' if dry_run else 'Removed'} {count(pruned.answers, 'answer')} (about {_size(pruned.bytes)}) "
        f"and {count(pruned.damaged, 'damaged file')}, leaving {_size(pruned.bytes_left)}."
    )
    if max_bytes is not None and pruned.bytes_left > max_bytes:
        click.echo("That is over --max-size, since answers in use are never removed. See --forget-after.")


@contextmanager
def _inventory(where: str, forget_after: float | None = None) -> Iterator["Inventory"]:
    from rowmill._util.files import Location
    from rowmill._util.scratch import scratch_folder
    from rowmill.job.dates import with_steady_store
    from rowmill.pipeline.run import targets_of
    from rowmill.store import Store
    from rowmill.store.pruning import Inventory

    Console()
    job = Job.from_file(where) if where.endswith((".yaml", ".yml")) else None
    found = Store(targets_of(with_steady_store(job)).store if job else Location.of(where))
    if not found.exists():
        raise BadJob(f"{found.root}: there is no store here. Name a store's folder, or a job file that has run.")
    with scratch_folder(job.scratch if job else None) as scratch:
        yield Inventory(found, scratch, forget_after)


def _size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")
