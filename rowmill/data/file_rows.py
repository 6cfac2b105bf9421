"""A row for each file: its `path` under the input's folder and, for a document, its `text`."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from rowmill._util import jsontext
from rowmill._util.files import Location
from rowmill.data.data_files import combined_digest
from rowmill.data.file_columns import partition_values, relative_name
from rowmill.data.file_kinds import DOCUMENTS
from rowmill.data.file_names import extension
from rowmill.data.input_files import InputFiles
from rowmill.data.readers.base import RowGroup
from rowmill.data.readers.documents import read_text
from rowmill.data.readers.source import Source
from rowmill.data.sizes import BATCH_BYTES, BATCH_ROWS
from rowmill.data.table import FILE_UNIT, Table
from rowmill.data.table_writer import TableWriter
from rowmill.errors import InputRefused, StorageError
from rowmill.job.settings import InputSettings
from rowmill.types import INVALID_INPUT, Failure

_Row = tuple[dict[str, str | None], Failure | None]


def from_each_file(found: InputFiles, settings: InputSettings, folder: Path, limit: int | None) -> Table:
    with TableWriter(folder) as writer:
        digests = add_each_file(writer, replace(found, files=found.files[:limit]), settings)
        return replace(writer.finish(combined_digest(digests)), files=len(digests))


def add_each_file(writer: TableWriter, found: InputFiles, settings: InputSettings) -> list[str]:
    """Returns a digest of each row. A file that cannot be read fails its own row, whatever `checks.on_invalid` says."""
    digests = []

    def row(file: Location) -> _Row:
        name = relative_name(file, found.root)
        writer.add_file_name(name)
        values: dict[str, str | None] = {"path": name}
        failure = None
        if found.format == DOCUMENTS:
            source = Source(file, settings, (), writer.folder, sampling=False)
            values["text"], failure = _text(source, name)
        values |= {key: value for key, value in partition_values(name).items() if key not in values}
        digests.append(hashlib.sha256(jsontext.dumps(values)).hexdigest())
        return values, failure

    own = ["path", "text"] if found.format == DOCUMENTS else ["path"]
    writer.columns.see_table(pa.schema(dict.fromkeys(own, pa.string())).empty_table())
    for rows in _batches(map(row, found.files)):
        keys = dict.fromkeys(key for values, _ in rows for key in values)
        table = pa.Table.from_pylist([values for values, _ in rows], pa.schema(dict.fromkeys(keys, pa.string())))
        failures = {index: failure for index, (_, failure) in enumerate(rows) if failure}
        writer.add(RowGroup(table, range(writer.rows, writer.rows + len(rows)), failures=failures))
    writer.end_file(found.root.name, FILE_UNIT)
    return digests


def _text(source: Source, name: str) -> tuple[str | None, Failure | None]:
    try:
        with source:
            return read_text(source, extension(name)), None
    except InputRefused as error:
        cause = str(error).removeprefix(f"{source.name}: ")
    except FileNotFoundError:
        cause = "it is gone, or is a link that leads nowhere."
    except StorageError as error:
        if not (source.location.is_local and isinstance(error.__cause__, PermissionError)):
            raise  # It may pass, and would cost the output a row that it had yesterday.
        cause = "there is no permission to read it."
    return None, Failure(INVALID_INPUT, f"{name}: {cause}")


def _batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row[0].get("text") or "")
        if len(batch) == BATCH_ROWS or size >= BATCH_BYTES // 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
