"""Puts finished files in place, one run at a time, so that an output is never beside another run's manifest."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rowmill._util.files import Location
from rowmill._util.locks import LockLost, locked
from rowmill.data import Table
from rowmill.errors import StorageError
from rowmill.output.targets import Targets

log = logging.getLogger(__name__)
T = TypeVar("T")

_ATTEMPTS = 3


@dataclass(frozen=True)
class Part:
    name: str
    sha256: str


@dataclass(frozen=True)
class WrittenOutput:
    path: str
    format: str
    bytes: int
    sha256: str
    parts: tuple[Part, ...] | None = None
    """Of a folder."""
    version: int | None = None
    """Of a Delta table."""


def publish_files(
    rows: Table,
    files: Sequence[str],
    targets: Targets,
    describe: Callable[[WrittenOutput], dict[str, Any]],
    report: Location,
) -> dict[str, Any]:
    """Writes the output and the manifest that `describe` gives, and returns that. The old `report` is removed."""
    paths = [Path(file) for file in files]
    written = _measure(paths, targets)

    def put_in_place(confirm_lock: Callable[[], None]) -> dict[str, Any]:
        manifest_file = targets.manifest.as_private_as(targets.manifest)

        def retire() -> None:
            # A run that is killed from here on leaves these missing, and not describing other data.
            confirm_lock()
            report.discard()
            if written.parts is None:
                manifest_file.discard()

        version = None
        if targets.table:
            retire()
            version = targets.table.replace(rows)
        elif written.parts is None:
            targets.protected(targets.output).write(paths[0], retire)
        else:
            _add_parts(written.parts, paths, targets, confirm_lock)
            retire()
        manifest = describe(replace(written, version=version))
        manifest_file.write(json.dumps(manifest, indent=1).encode() + b"\n", confirm_lock)
        if targets.is_folder:
            _remove_parts(targets.part_names() - {part.name for part in written.parts or ()}, targets, confirm_lock)
        confirm_lock()
        return manifest

    return _with_lock(targets, put_in_place)


def write_report(page: bytes, place: Location, targets: Targets, manifest: dict[str, Any]) -> bool:
    """Writes nothing, and returns False, if another run has replaced the output that this manifest describes."""

    def write(confirm_lock: Callable[[], None]) -> bool:
        try:
            current = json.loads(targets.manifest.read())
        except FileNotFoundError:
            return False
        if any(current.get(name) != manifest[name] for name in ("started_at", "output")):
            return False
        place.write(page, confirm_lock)
        try:
            confirm_lock()
        except LockLost:
            place.discard()  # It may have landed on the report of the run that took over.
            raise
        return True

    return _with_lock(targets, write)


def withdraw(targets: Targets) -> None:
    """Removes an output that Rowmill wrote, as its manifest shows. It touches nothing else."""

    def remove(confirm_lock: Callable[[], None]) -> None:
        if targets.is_folder:
            targets.manifest.delete()
            _remove_parts(targets.part_names(), targets, confirm_lock)
        else:
            targets.output.delete()
            targets.manifest.delete()

    try:
        targets.manifest.read()
    except FileNotFoundError:
        return
    _with_lock(targets, remove)


def _with_lock(targets: Targets, work: Callable[[Callable[[], None]], T]) -> T:
    """A run that lost its lock may have written among another's files, so it does all of its work again."""

    def attempt() -> T:
        with locked(targets.lock, f"Waiting for another run to finish publishing {targets}.") as confirm_lock:
            return work(confirm_lock)

    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except LockLost:
            log.warning("This run stalled, and another began to publish %s. Trying again.", targets)
    return attempt()


def _measure(files: list[Path], targets: Targets) -> WrittenOutput:
    digests = [_digest(file) for file in files]
    size = sum(file.stat().st_size for file in files)
    if targets.table or not targets.is_folder:
        return WrittenOutput(targets.url, targets.format, size, digests[0])
    # A part's name holds its digest, so it never overwrites one that the current manifest still lists.
    parts = [
        Part(f"{file.stem}-{digest[:8]}{file.suffix}", digest) for file, digest in zip(files, digests, strict=True)
    ]
    whole = hashlib.sha256("".join(digests).encode()).hexdigest()
    return WrittenOutput(targets.output.url, targets.format, size, whole, tuple(parts))


def _add_parts(parts: Sequence[Part], files: list[Path], targets: Targets, confirm_lock: Callable[[], None]) -> None:
    """If it fails or is stopped, it leaves the folder as it was."""
    folder, earlier = targets.protected(targets.output), targets.part_names()
    try:
        for part, file in zip(parts, files, strict=True):
            (folder / part.name).write(file)
    except BaseException:
        with suppress(StorageError):
            _remove_parts(targets.part_names() - earlier, targets, confirm_lock)
        raise


def _remove_parts(names: set[str], targets: Targets, confirm_lock: Callable[[], None]) -> None:
    confirm_lock()
    for name in names:
        (targets.output / name).delete()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
