"""Writes a snapshot as local files."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from rowmill.datasets.batch import Batch
from rowmill.datasets.snapshot import Snapshot
from rowmill.datasets.writers import EXTENSIONS, WRITERS
from rowmill.errors import BadJob
from rowmill.job.formats import OutputOptions


@dataclass(frozen=True)
class Exported:
    files: tuple[str, ...]
    """Local paths, in order."""
    neutralised: int
    """How many cells were kept from running as formulas."""


def output_format(name: str) -> str | None:
    """The format that a name's extension asks for, or None for a folder. Raises BadJob if it cannot be written."""
    extension = posixpath.splitext(name)[1].lower()
    # run-1.5 and v0.2b are folders.
    if not extension[1:2].isalpha():
        return None
    if extension not in EXTENSIONS:
        known = ", ".join(f".{format}" for format in WRITERS)
        raise BadJob(f"{name}: Rowmill cannot write {extension} files. Use one of {known}, or end a folder with /.")
    return EXTENSIONS[extension]


def export(snapshot: Snapshot, folder: Path, format: str, options: OutputOptions, *, parts: bool) -> Exported:
    """One file, or numbered parts that share one schema. The same rows always give the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    write, schema = WRITERS[format], snapshot.schema
    if not parts or not snapshot.rows:
        path = folder / f"{'part-00000' if parts else 'output'}.{format}"
        return Exported((str(path),), write(snapshot.batches(), schema, path, options))
    # Names of one length sort in input order.
    digits = max(5, len(str((snapshot.rows - 1) // options.part_rows)))
    files, neutralised = [], 0
    for number, batches in groupby(_cut(snapshot, options.part_rows), lambda batch: batch.start // options.part_rows):
        path = folder / f"part-{number:0{digits}}.{format}"
        neutralised += write(batches, schema, path, options)
        files.append(str(path))
    return Exported(tuple(files), neutralised)


def _cut(snapshot: Snapshot, part_rows: int) -> Iterator[Batch]:
    """The batches, cut again wherever a part ends."""
    for batch in snapshot.batches():
        ends = range(part_rows - batch.start % part_rows, len(batch), part_rows)
        if not ends:
            yield batch
            continue
        lines = batch.written.split(b"\n") if batch.written else None
        for low, high in zip([0, *ends], [*ends, len(batch)], strict=True):
            cells = {name: column[low:high] for name, column in batch.cells.items()}
            written = b"\n".join(lines[low:high]) if lines else None
            yield replace(batch, start=batch.start + low, rows=high - low, cells=cells, written=written, problems={})
