"""Reads a job's input, once, into a table."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow as pa

from rowmill._util.files import Location
from rowmill.data.cells import no_rows
from rowmill.data.connectors import table_input
from rowmill.data.connectors.base import TableInput
from rowmill.data.declared import check_type_names, declare
from rowmill.data.file_columns import path_columns, refuse_hidden_source, relative_name, with_columns
from rowmill.data.file_kinds import ROW_FOR_EACH_FILE, suggestion
from rowmill.data.file_rows import from_each_file
from rowmill.data.input_files import InputFiles, extension, file_name, input_files, missing
from rowmill.data.memory.reader import read_in_memory
from rowmill.data.names import loose, match_column
from rowmill.data.options import refuse_other_options
from rowmill.data.readers import EXTENSIONS, reader_for
from rowmill.data.readers.base import MOST_COLUMNS, JsonRows, RowGroup, excerpt
from rowmill.data.readers.source import Source
from rowmill.data.schema import Columns
from rowmill.data.sizes import gathered
from rowmill.data.table import Table
from rowmill.data.table_writer import TableWriter
from rowmill.errors import InputRefused
from rowmill.job.formats import InputOptions
from rowmill.job.settings import InputSettings

_LOOK_AHEAD_ROWS = 100_000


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
    return declare(table, settings) if settings.schema else table


def _from_memory(value: object, settings: InputSettings, folder: Path, limit: int | None, columns: list[str]) -> Table:
    def place(row: int) -> str:
        return f"{settings.name} row {row}"

    with TableWriter(folder) as writer:
        for row_group in read_in_memory(value, settings, limit, columns):
            if not settings.mark_invalid:
                _refuse_broken(row_group, place)
            writer.add(_with_failures(row_group, place))
            _refuse_too_wide(writer.columns, settings.name)
        if not writer.rows:
            remedy = "Check that it is the right input. A stream or a generator can be read only once."
            _allow_no_rows(writer, settings, columns, f"{settings.name}: there are no rows. {remedy}")
        writer.end_file(settings.name, "row")
        return replace(writer.finish(), files=0)


def _from_table(
    source: TableInput, settings: InputSettings, folder: Path, limit: int | None, columns: list[str]
) -> Table:
    refuse_other_options(settings, source.options, source.kind)
    with TableWriter(folder) as writer, closing(source.read(limit)) as batches:
        for rows in gathered(batches, limit):
            writer.columns.see_table(rows.slice(0, 0))  # Which is all that a table with no rows gives.
            whole = RowGroup(rows, range(writer.rows + 1, writer.rows + 1 + len(rows)))
            for row_group in whole.batches(None if limit is None else limit - writer.rows):
                writer.add(row_group)
        if not writer.rows:
            refusal = f"{settings.name}: there are no rows. Check that it is the right input."
            _allow_no_rows(writer, settings, [] if len(writer.columns) else columns, refusal)
        writer.end_file(source.name, "row")
        return replace(writer.finish(), files=0, version=source.version)


def _from_files(settings: InputSettings, folder: Path, limit: int | None, columns: list[str]) -> Table:
    found = input_files(settings)
    if found.format in ROW_FOR_EACH_FILE:
        refuse_other_options(settings, ("format", "encoding", "max_record_mb"), f"read as {found.format}")
        if len(found.files) == 1 and not found.files[0].fs.exists(found.files[0].path):
            raise missing(found.files[0])
        return from_each_file(found, settings, folder, limit)
    for_tables = {"table", "query", "config", "version", *([] if found.is_a_split else ["split"])}
    refuse_other_options(settings, InputOptions.model_fields.keys() - for_tables, "read as files")
    # Prose reads as a table with a fault, or as one whose header is its first line.
    could_be_prose = not found.format and not any(map(_is_named_as_data, found.files))
    hint = suggestion(found.extensions) if could_be_prose else ""
    try:
        table = _from_data_files(found, settings, folder, limit, columns)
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


def _from_data_files(
    found: InputFiles, settings: InputSettings, folder: Path, limit: int | None, columns: list[str]
) -> Table:
    digests: list[str] = []
    header: pa.Schema | None = None
    with TableWriter(folder) as writer:
        for file in found.files:
            name = relative_name(file, found.root)
            added = path_columns(name, settings.options.source_column)
            own = [column for column in columns if match_column(column, list(added)) is None] or columns
            source = Source(file, settings, own, writer.folder, sampling=limit is not None)
            try:
                with source:
                    _add_file(source, name, writer, limit, settings)
            except FileNotFoundError:
                raise missing(file) from None
            writer.end_file(name, source.unit, source.delimiter)
            digests.append(source.digest)
            if header is None and source.schema:
                header = pa.schema(
                    [*source.schema, *((one, pa.string()) for one in added if one not in source.schema.names)],
                    source.schema.metadata,
                )
            if writer.rows == limit:
                break
        if not writer.rows:
            where = found.files[0] if len(found.files) == 1 else found.root
            if header:
                writer.columns.see_table(no_rows(header))
            remedy = "Check that it is the right input, and was saved whole."
            _allow_no_rows(writer, settings, [] if header else columns, f"{where}: there are no rows. {remedy}")
        return writer.finish(_combined(digests) if limit is None else None)


def _allow_no_rows(writer: TableWriter, settings: InputSettings, columns: list[str], refusal: str) -> None:
    """An input that does not say which columns it has is taken to have these, of no type."""
    if not settings.allow_empty:
        raise InputRefused(f"{refusal} To publish an empty output instead, set allow_empty to true.")
    if columns:
        names = {loose(name): name for name in reversed(columns)}
        writer.columns.see_table(pa.table({name: pa.nulls(0) for name in reversed(names.values())}))


def _add_file(source: Source, name: str, writer: TableWriter, limit: int | None, settings: InputSettings) -> None:
    added = path_columns(name, settings.options.source_column)
    read = reader_for(source, extension(file_name(source.location)))
    with closing(read(source)) as row_groups:
        for number, whole in enumerate(row_groups):
            starts_a_later_file = number == 0 and writer.rows > 0
            if starts_a_later_file and source.has_header and isinstance(whole.rows, pa.Table):
                _refuse_a_row_as_header(whole.rows.column_names, writer.columns, source)
            refuse_hidden_source(whole, settings.options.source_column, name)
            for row_group in with_columns(whole, added).batches(None if limit is None else limit - writer.rows):
                if not settings.mark_invalid:
                    _refuse_broken(row_group, source.place)
                writer.add(_with_failures(row_group, lambda line: f"{name} {source.unit} {line}"))
                _refuse_too_wide(writer.columns, source.name)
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


def _refuse_too_wide(columns: Columns, name: str) -> None:
    if len(columns) > MOST_COLUMNS:
        remedy = "Put keys that vary from row to row inside one field."
        raise InputRefused(f"{name}: there are more than {MOST_COLUMNS:,} columns. {remedy}")


def _refuse_broken(row_group: RowGroup, place: Callable[[int], str]) -> None:
    if row_group.broken:
        first = min(row_group.broken)
        raise InputRefused(row_group.broken[first].refusal(place(row_group.lines[first])))


def _with_failures(row_group: RowGroup, place: Callable[[int], str]) -> RowGroup:
    """Makes a failed row of each broken record."""
    failures = {index: broken.failure(place(row_group.lines[index])) for index, broken in row_group.broken.items()}
    return replace(row_group, failures=failures)


def _combined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("\n".join(digests).encode()).hexdigest()
