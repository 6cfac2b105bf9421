"""Puts finished files in place, so that a reader sees the old output or the new one."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.data.writers import WRITERS
from rowmill.output.targets import Targets

_PART = re.compile(rf"part-\d{{5,}}-[0-9a-f]{{8}}\.({'|'.join(WRITERS)})")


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


def write_output(files: Sequence[str], targets: Targets) -> WrittenOutput:
    """A crash between this and `write_manifest` is repaired by the next run."""
    digests = [_digest(Path(file)) for file in files]
    size = sum(Path(file).stat().st_size for file in files)
    if not targets.is_folder:
        [file] = files
        targets.output.write(Path(file))
        return WrittenOutput(targets.output.url, targets.format, size, digests[0])
    # A part's name holds its digest, so it never overwrites one that the current manifest still lists.
    parts = [Part(f"part-{number:05d}-{digest[:8]}.{targets.format}", digest) for number, digest in enumerate(digests)]
    for part, file in zip(parts, files, strict=True):
        (targets.output / part.name).write(Path(file))
    whole = hashlib.sha256("".join(digests).encode()).hexdigest()
    return WrittenOutput(targets.output.url, targets.format, size, whole, tuple(parts))


def write_manifest(manifest: dict[str, Any], targets: Targets) -> None:
    targets.manifest.write(json.dumps(manifest, indent=1).encode() + b"\n")
    if targets.is_folder:
        _remove_stale_parts(targets)


def withdraw(targets: Targets) -> None:
    """Removes an output that Rowmill wrote, as its manifest shows. It touches nothing else."""
    try:
        targets.manifest.read()
    except FileNotFoundError:
        return
    if not targets.is_folder:
        targets.output.delete()
    targets.manifest.delete()
    if targets.is_folder:
        _remove_stale_parts(targets)


def _remove_stale_parts(targets: Targets) -> None:
    present = [name for name in targets.output.list() if _PART.fullmatch(name)]
    try:  # Read back, since another run may have published meanwhile.
        listed = {part["name"] for part in json.loads(targets.manifest.read())["output"]["parts"]}
    except FileNotFoundError:
        listed = set()
    for name in set(present) - listed:
        (targets.output / name).delete()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
