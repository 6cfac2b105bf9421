"""Reads a job's input, once, into a table."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from rowmill._util.files import Location
from rowmill.data.connectors import table_input
from rowmill.data.connectors.base import TableInput
from rowmill.data.data_files import from_data_files
from rowmill.data.declared import check_type_names, declare, declared_schema
from rowmill.data.file_kinds import ROW_FOR_EACH_FILE, suggestion
from rowmill.data.file_names import extension, file_name
from rowmill.data.file_rows import from_each_file
from rowmill.data.input_files import InputFiles, input_files, missing
from rowmill.data.memory.reader import read_in_memory
from rowmill.data.names import loose, match_column
from rowmill.data.readers import EXTENSIONS
from rowmill.data.readers.base import RowGroup, excerpt
from rowmill.data.refusals import allow_no_rows, refuse_broken, refuse_other_options, refuse_too_wide, with_failures
from rowmill.data.sizes import gathered
from rowmill.data.table import Table
from rowmill.data.table_writer import TableWriter
from rowmill.errors import InputRefused
from rowmill.job.formats import InputOptions
from rowmill.job.settings import InputSettings


def ingest(settings: InputSettings, folder: Path, *, limit: int | None = None, columns: Sequence[str] = ()) -> Table:
    """Stops after `limit` rows. Raises InputRefused, or BadJob for settings that do not fit the input.

    `columns` are the names that the job uses. They help to find a file's header, and say which cells must be readable.
    """
    check_type_names(settings.schema)
    columns = [*columns, *settings.schema]
    if settings.in_memory:
        table = _from_memory(settings.in_memory.value, settings, folder, limit, columns)
    elif source := table_input(settings):
        table = _from_table(source, settings, folder, limit, columns)
    else:
        table = _from_files(settings, folder, limit, columns)
    return declare(table, settings, declared_schema(table, settings)) if settings.schema else table


def _from_memory(value: object, settings: InputSettings, folder: Path, limit: int | None, columns: list[str]) -> Table:
    def place(row: int) -> str:
        return f"{settings.name} row {row}"

    with TableWriter(folder) as writer:
        for row_group in read_in_memory(value, settings, limit, columns):
            if not settings.mark_invalid:
                refuse_broken(row_group, place)
            writer.add(with_failures(row_group, place))
            refuse_too_wide(writer.columns, settings.name)
        if not writer.rows:
            remedy = "Check that it is the right input. A stream or a generator can be read only once."
            allow_no_rows(writer, settings, columns, f"{settings.name}: there are no rows. {remedy}")
        writer.end_file(settings.name, "row")
        return replace(writer.finish(), files=0)


def _from_table(
    source: TableInput, settings: InputSettings, folder: Path, limit: int | None, columns: list[str]
) -> Table:
    refuse_other_options(settings, source.options, source.kind)
    with TableWriter(folder) as writer, closing(source.read(limit)) as batches:
        for rows in gathered(batches, limit):
            writer.columns.see_table(rows.slice(0, 0))  # Which is all that a table with no rows gives.
            _refuse_undecodable(rows, writer.rows, settings.name)
            whole = RowGroup(rows, range(writer.rows + 1, writer.rows + 1 + len(rows)))
            for row_group in whole.batches(None if limit is None else limit - writer.rows):
                writer.add(row_group)
        if not writer.rows:
            refusal = f"{settings.name}: there are no rows. Check that it is the right input."
            allow_no_rows(writer, settings, [] if len(writer.columns) else columns, refusal)
        writer.end_file(source.name, "row")
        return replace(writer.finish(), files=0, version=source.version)


def _refuse_undecodable(rows: pa.Table, earlier: int, name: str) -> None:
    """SQLite stores any bytes as text, and its driver passes them on."""
    for column, cells in zip(rows.column_names, rows.columns, strict=True):
        try:
            cells.validate(full=True)
        except pa.ArrowInvalid as error:
            place = f"{name}: the column {column}, among rows {earlier + 1:,} to {earlier + len(rows):,}"
            raise InputRefused(f"{place}, cannot be read: {error}. Correct the value, or cast it to bytes.") from None


def files_to_read(settings: InputSettings) -> InputFiles:
    """Raises InputRefused, or BadJob for options that these files have no use for."""
    found = input_files(settings)
    if found.format in ROW_FOR_EACH_FILE:
        refuse_other_options(settings, ("format", "encoding", "max_record_mb"), f"read as {found.format}")
        if len(found.files) == 1 and not found.files[0].fs.exists(found.files[0].path):
            raise missing(found.files[0])
        return found
    for_tables = {"table", "query", "config", "version", *([] if found.is_a_split else ["split"])}
    refuse_other_options(
        settings, InputOptions.model_fields.keys() - for_tables, "files, with no splits or versions to choose from"
    )
    return found


def could_be_prose(found: InputFiles) -> bool:
    """Prose reads as a table with a fault, or as one whose header is its first line."""
    return not found.format and not any(map(_is_named_as_data, found.files))


def _from_files(settings: InputSettings, folder: Path, limit: int | None, columns: list[str]) -> Table:
    found = files_to_read(settings)
    if found.format in ROW_FOR_EACH_FILE:
        return from_each_file(found, settings, folder, limit)
    hint = suggestion(found.extensions) if could_be_prose(found) else ""
    try:
        table = from_data_files(found, settings, folder, limit, columns)
    except InputRefused as error:
        error.args = (f"{error}{hint}",)
        raise
    lacking = [name for name in columns if match_column(name, table.schema.names) is None]
    if hint and lacking and {"path", "text"}.intersection(map(loose, lacking)):
        names = excerpt(", ".join(table.schema.names))
        raise InputRefused(f"{settings.name}: read as a table, it has no column {lacking[0]}, only: {names}.{hint}")
    return table


def _is_named_as_data(file: Location) -> bool:
    return extension(file_name(file)) in EXTENSIONS.keys() - {".txt"}
