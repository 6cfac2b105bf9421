"""Cuts a table that was just read into tables that each stand alone."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import pyarrow as pa

from rowmill.data.partition import Partition
from rowmill.data.table import FILE_UNIT, NAMES, Origin, Table, json_lines
from rowmill.data.table_writer import TableWriter


def cut_table(table: Table, rows: int, folder: Path) -> Iterator[Table]:
    """Tables of about this many rows, in order. They are cut between partitions, and keep their rows' places."""
    if table.rows <= rows:
        yield table
        return
    as_read = replace(table, declared=None)
    names = json_lines(Path(table.folder, NAMES))
    with ExitStack() as stack:
        declared = None
        if table.declared:
            file = pa.ipc.open_file(stack.enter_context(pa.OSFile(table.declared)))
            declared = map(file.get_batch, range(file.num_record_batches))
        for _, of_piece in groupby(_with_origins(as_read), key=lambda pair: pair[1].start // rows):
            with TableWriter(folder) as writer:
                partitions = 0
                for origin, of_file in groupby(of_piece, key=lambda pair: pair[0]):
                    for _, partition in of_file:
                        writer.copy(partition, table.lines(partition.start, len(partition)))
                        for name in islice(names, len(partition) if origin.unit == FILE_UNIT else 0):
                            writer.add_file_name(name)
                        partitions += 1
                    writer.end_file(origin.name, origin.unit, origin.delimiter)
                piece = writer.finish(table.digest, as_read.schema)
            if declared:  # It has a batch for each partition.
                piece = replace(piece, declared=str(writer.folder / "declared.arrow"))
                with pa.ipc.new_file(piece.declared, file.schema) as copy:
                    for batch in islice(declared, partitions):
                        copy.write_batch(batch)
            yield piece


def _with_origins(table: Table) -> Iterator[tuple[Origin, Partition]]:
    origins = table.origins()
    origin = next(origins)
    for partition in table.partitions():
        while partition.start >= origin.start + origin.rows:
            origin = next(origins)
        yield origin, partition
