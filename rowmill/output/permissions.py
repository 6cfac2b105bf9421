"""Before a model loads: whether the output can be written, and whether its store gives a private one away."""

import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from rowmill._util.access import allowed_mode, restrict
from rowmill._util.files import Location
from rowmill._util.locks import try_leasing
from rowmill._util.secrets import redact
from rowmill.data.layouts import DELTA, layout_of, table_above
from rowmill.errors import BadJob, StorageError
from rowmill.output.targets import Targets

log = logging.getLogger(__name__)


def refuse_unwritable(targets: Targets, report: Location) -> None:
    """Raises StorageError or BadJob, and leaves nothing behind, not even a folder."""
    _refuse_unwritable_files(targets, report)
    if targets.own_table:
        targets.own_table.refuse_unwritable()
    if above := table_above(targets.output if targets.is_folder else targets.output.parent):
        raise BadJob(f"output: {above[0]} is {above[1]}, whose readers would not see these rows. Name another place.")
    layout = layout_of(targets.output) if targets.is_folder else None
    if layout and not (layout == DELTA and targets.table):
        remedy = "To replace its rows, set output_options.format to delta." if layout == DELTA else "Name another."
        raise BadJob(f"output: {targets.output} is {layout}, whose readers would not see these rows. {remedy}")


def _refuse_unwritable_files(targets: Targets, report: Location) -> None:
    if not targets.output.is_local:
        try:
            try_leasing(targets.lock)
        except StorageError as error:
            raise _refusal(targets.output, str(error.__cause__), "Check the bucket and storage_options") from error
        return
    data = targets.output / f"part.{targets.format}" if targets.is_folder else targets.output
    for file, shown in ((data, targets.output), (targets.manifest, targets.manifest), (report, report)):
        if obstacle := _obstacle(Path(os.path.realpath(file.path))):
            raise _refusal(shown, obstacle, "Correct that")


def protect_store(targets: Targets, *, is_named: bool) -> None:
    """The store holds the output's answers. One that the job names, or that others use, is not Rowmill's to close."""
    if not targets.store.is_local:
        return
    folder, limits = Path(targets.store.path), targets.protected(targets.store).limits
    with suppress(OSError):  # Some file systems have no permissions.
        status = folder.stat()
        mode = stat.S_IMODE(status.st_mode)
        has_other_group = any(readers.group != status.st_gid for readers in limits)
        if not (mode & 0o055 & ~allowed_mode(limits) or (mode & 0o050 and has_other_group)):
            return
        if is_named or any(path.lstat().st_uid != os.geteuid() for path in (folder, *folder.rglob("*"))):
            log.warning(
                "%s is private, but others can read its answers in %s. Restrict that folder, or set store to another.",
                targets,
                targets.store,
            )
        else:
            restrict(folder, mode, limits)


def _obstacle(file: Path) -> str | None:
    """What would keep a new file from taking this one's place."""
    try:
        folder = next(parent for parent in file.parents if parent.exists())
    except OSError as error:
        return error.strerror
    if not folder.is_dir():
        return f"{Location.of(folder)} is a file, not a folder"
    try:
        # Permission bits do not tell of a read-only mount, a quota, or a server that does not trust root.
        with tempfile.TemporaryFile(dir=folder, prefix=".rowmill-", suffix=".tmp", buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        return f"{error.strerror}, in {folder}"
    try:
        status, parent = file.stat(), folder.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        return error.strerror
    if stat.S_ISDIR(status.st_mode):
        return "it is a folder"
    if os.geteuid() == 0:
        return None
    if not status.st_mode & stat.S_IWUSR:
        return "it is read-only"
    if parent.st_mode & stat.S_ISVTX and os.geteuid() not in (status.st_uid, parent.st_uid):
        return "it belongs to another user"
    return None


def _refusal(place: Location, cause: str, remedy: str) -> StorageError:
    return StorageError(
        redact(
            f"{place}: cannot write: {cause.rstrip('.')}. {remedy}, or set output to another place. Nothing was asked."
        )
    )
