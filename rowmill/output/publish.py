"""Puts finished files in place, so that a reader sees the old output or the new one."""

import hashlib
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rowmill.output.targets import Targets

_PART = re.compile(r"part-\d{5,}-[0-9a-f]{8}\.(jsonl|parquet|csv|tsv)")


def publish(files: Sequence[str], targets: Targets, manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest as written, with the output's digest. A crash before it is repaired by the next run."""
    began = time.monotonic()
    digests = [_digest(Path(file)) for file in files]
    output = manifest.get("output", {}) | {"path": targets.output.url, "format": targets.format}
    output["bytes"] = sum(Path(file).stat().st_size for file in files)
    if targets.is_folder:
        # A part's name holds its digest, so it never overwrites one that the current manifest still lists.
        names = [f"part-{number:05d}-{digest[:8]}.{targets.format}" for number, digest in enumerate(digests)]
        places = [targets.output / name for name in names]
        output["parts"] = [{"name": name, "sha256": digest} for name, digest in zip(names, digests, strict=True)]
        output["sha256"] = hashlib.sha256("".join(digests).encode()).hexdigest()
    else:
        places = [targets.output]
        output["sha256"] = digests[0]
    for place, file in zip(places, files, strict=True):
        place.write(Path(file))
    seconds, timings = round(time.monotonic() - began, 3), dict(manifest["timings"])
    timings |= {"publish": seconds, "total": round(timings.pop("total") + seconds, 3)}
    manifest = manifest | {"output": output, "timings": timings}
    targets.manifest.write(json.dumps(manifest, indent=1).encode() + b"\n")
    if targets.is_folder:
        _remove_stale_parts(targets)
    return manifest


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
