"""Reads a job's input, once, into a table."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from rowmill.data.declared import check_type_names, declare
from rowmill.data.input_files import extension, file_name, input_files, input_folder, missing
from rowmill.data.readers import reader_for
from rowmill.data.readers.base import MOST_COLUMNS, RowGroup, excerpt
from rowmill.data.readers.source import Source
from rowmill.data.schema import Columns
from rowmill.data.table import Table
from rowmill.data.table_writer import TableWriter
from rowmill.errors import InputRefused
from rowmill.job.settings import InputSettings


def ingest(settings: InputSettings, folder: Path, *, limit: int | None = None, columns: Sequence[str] = ()) -> Table:
    """Stops after `limit` rows. `columns`, the names that the job uses, help to find a header. Raises InputRefused."""
    check_type_names(settings.schema)
    files = input_files(settings)
    root = input_folder(settings)
    digests: list[str] = []
    with TableWriter(folder) as writer:
        for file in files:
            source = Source(
                file, root, settings, [*columns, *settings.schema], writer.folder, sampling=limit is not None
            )
            try:
                with source:
                    _record(source, writer, limit, mark=settings.mark_invalid)
            except FileNotFoundError:
                raise missing(file) from None
            writer.end_file(_short_name(source), source.unit, source.delimiter)
            digests.append(source.digest)
            if writer.rows == limit:
                break
        if not writer.rows:
            where = files[0] if len(files) == 1 else root
            raise InputRefused(f"{where}: there are no rows. Check that it is the right input, and was saved whole.")
        table = writer.finish(_combined(digests) if limit is None else None)
    return declare(table, settings) if settings.schema else table


def _record(source: Source, writer: TableWriter, limit: int | None, *, mark: bool) -> None:
    read = reader_for(source, extension(file_name(source.location)))
    with closing(read(source)) as row_groups:
        for number, whole in enumerate(row_groups):
            if not number and writer.rows and source.has_header and isinstance(whole.rows, pa.Table):
                _refuse_a_row_as_header(whole.rows.column_names, writer.columns, source)
            for row_group in whole.batches(None if limit is None else limit - writer.rows):
                writer.add(_judged(row_group, source, mark))
                if len(writer.columns) > MOST_COLUMNS:
                    remedy = "Put keys that vary from row to row inside one field."
                    raise InputRefused(f"{source.name}: there are more than {MOST_COLUMNS:,} columns. {remedy}")
            if writer.rows == limit:
                return


def _refuse_a_row_as_header(names: list[str], earlier: Columns, source: Source) -> None:
    """Tools that split a file leave its header in the first part only."""
    if not any(name in earlier for name in earlier.known_as(names)):
        cause = f"its header, {excerpt(', '.join(names))}, names no column of the files before it"
        raise InputRefused(f"{source.name}: {cause}. Give every file a header, or leave this one out with a glob.")


def _judged(row_group: RowGroup, source: Source, mark: bool) -> RowGroup:
    failures = {}
    for index, broken in sorted(row_group.broken.items()):
        if not mark:
            raise InputRefused(broken.refusal(source.place(row_group.lines[index])))
        failures[index] = broken.failure(f"{_short_name(source)} {source.unit} {row_group.lines[index]}")
    row_group.failures = failures
    return row_group


def _short_name(source: Source) -> str:
    """Reasons are published, so they name a file the same way wherever the job is run from."""
    return "/".join([*source.folders, file_name(source.location)])


def _combined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("\n".join(digests).encode()).hexdigest()
