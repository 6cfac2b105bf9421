"""Writes a table as local files."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from rowmill.data.partition import Partition
from rowmill.data.table import Table
from rowmill.data.writers import EXTENSIONS, WRITERS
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


def export(table: Table, folder: Path, format: str, options: OutputOptions, *, parts: bool) -> Exported:
    """One file, or numbered parts that share one schema. The same rows always give the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    write, schema = WRITERS[format], table.schema
    if not parts or not table.rows:
        path = folder / f"{'part-00000' if parts else 'output'}.{format}"
        neutralised = write(table.partitions(), schema, path, options)
        return Exported((str(path),), neutralised)
    # Names of one length sort in input order.
    digits = max(5, len(str((table.rows - 1) // options.part_rows)))
    files, neutralised = [], 0
    pieces = _cut(table, options.part_rows)
    for number, partitions in groupby(pieces, lambda piece: piece.start // options.part_rows):
        path = folder / f"part-{number:0{digits}}.{format}"
        neutralised += write(partitions, schema, path, options)
        files.append(str(path))
    return Exported(tuple(files), neutralised)


def _cut(table: Table, part_rows: int) -> Iterator[Partition]:
    """The partitions, cut again wherever a part ends."""
    for partition in table.partitions():
        first_end = part_rows - partition.start % part_rows
        ends = range(first_end, len(partition), part_rows)
        if not ends:
            yield partition
            continue
        for low, high in zip([0, *ends], [*ends, len(partition)], strict=True):
            yield partition.slice(low, high)
