"""Reads files that each hold rows into one table."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import pyarrow as pa

from rowmill.data.cells import no_rows
from rowmill.data.file_columns import path_columns, relative_name, with_path_columns
from rowmill.data.file_names import extension, file_name
from rowmill.data.input_files import InputFiles, missing
from rowmill.data.names import match_column
from rowmill.data.readers import reader_for
from rowmill.data.readers.base import JsonRows, RowGroup, excerpt
from rowmill.data.readers.source import Source
from rowmill.data.refusals import allow_no_rows, refuse_broken, refuse_too_wide, with_failures
from rowmill.data.schema import Columns
from rowmill.data.table import Table
from rowmill.data.table_writer import TableWriter
from rowmill.errors import InputRefused
from rowmill.job.settings import InputSettings

_LOOK_AHEAD_ROWS = 100_000


def from_data_files(
    found: InputFiles, settings: InputSettings, folder: Path, limit: int | None, columns: list[str]
) -> Table:
    with TableWriter(folder) as writer:
        digests, header = add_data_files(writer, found, settings, limit, columns)
        if not writer.rows:
            where = found.files[0] if len(found.files) == 1 else found.root
            if header:
                writer.columns.see_table(no_rows(header))
            remedy = "Check that it is the right input, and was saved whole."
            allow_no_rows(writer, settings, [] if header else columns, f"{where}: there are no rows. {remedy}")
        return writer.finish(combined_digest(digests) if limit is None else None)


def add_data_files(
    writer: TableWriter, found: InputFiles, settings: InputSettings, limit: int | None, columns: list[str]
) -> tuple[list[str], pa.Schema | None]:
    """Returns each file's digest, and the columns of the first file that names them even without rows."""
    digests: list[str] = []
    header: pa.Schema | None = None
    for file in found.files:
        name = relative_name(file, found.root)
        added = path_columns(name, settings, columns)
        own = [column for column in columns if match_column(column, list(added)) is None] or columns
        source = Source(file, settings, own, writer.folder, sampling=limit is not None)
        try:
            with source:
                _add_file(source, name, added, writer, limit, settings)
        except FileNotFoundError:
            raise missing(file) from None
        writer.end_file(name, source.unit, source.delimiter)
        digests.append(source.digest)
        if header is None and source.schema:
            more = [pa.field(column, pa.string()) for column in added if column not in source.schema.names]
            header = pa.schema([*source.schema, *more], source.schema.metadata)
        if writer.rows == limit:
            break
    return digests, header


def _add_file(
    source: Source,
    name: str,
    added: dict[str, str | None],
    writer: TableWriter,
    limit: int | None,
    settings: InputSettings,
) -> None:
    read = reader_for(source, extension(file_name(source.location)))
    with closing(read(source)) as row_groups:
        for number, whole in enumerate(row_groups):
            starts_a_later_file = number == 0 and len(writer.columns) > 0
            if starts_a_later_file and source.has_header and isinstance(whole.rows, pa.Table):
                _refuse_a_row_as_header(whole.rows.column_names, writer.columns, source)
            rows = with_path_columns(whole, added, name, settings)
            for row_group in rows.batches(None if limit is None else limit - writer.rows):
                if not settings.mark_invalid:
                    refuse_broken(row_group, source.place)
                writer.add(with_failures(row_group, lambda line: f"{name} {source.unit} {line}"))
                refuse_too_wide(writer.columns, source.name)
            if writer.rows == limit:
                _look_ahead_for(source.wanted, chain([whole], row_groups), writer.columns)
                return


def _look_ahead_for(wanted: Sequence[str], row_groups: Iterator[RowGroup], columns: Columns) -> None:
    """JSON has no header, so a sample's rows may all lack a column that the job is right to use."""
    lacking = [name for name in wanted if match_column(name, columns.schema().names) is None]
    rows = 0
    while lacking and rows < _LOOK_AHEAD_ROWS and (group := next(row_groups, None)):
        if not isinstance(group.rows, JsonRows):
            return
        rows += len(group)
        keys = list(dict.fromkeys(chain.from_iterable(group.rows.records)))
        for name in list(lacking):
            if key := match_column(name, keys):
                values = [{key: record.get(key)} for record in group.rows.records]
                columns.see_records(values, surrogates=group.rows.surrogates)
                lacking.remove(name)


def _refuse_a_row_as_header(names: list[str], earlier: Columns, source: Source) -> None:
    """Tools that split a file leave its header in the first part only."""
    if not any(name in earlier for name in earlier.known_as(names)):
        cause = f"its header, {excerpt(', '.join(names))}, names no column of the files before it"
        remedy = "Give every file a header, or leave this one out with a glob."
        raise InputRefused(f"{source.name}: {cause}. {remedy} If none has one, set input_options.header_line: 0.")


def combined_digest(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("\n".join(digests).encode()).hexdigest()
