"""The columns that a file's path gives its rows: Hive partitions, as in `lang=en/`, and the source column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from rowmill._util import jsontext
from rowmill._util.files import Location
from rowmill.data.file_names import extension, file_name
from rowmill.data.names import match_column
from rowmill.data.readers import EXTENSIONS
from rowmill.data.readers.base import JsonRows, RowGroup
from rowmill.errors import InputRefused
from rowmill.job.settings import InputSettings

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def relative_name(file: Location, root: Location) -> str:
    """Reasons and columns are published, so they name a file the same way wherever the job is run from."""
    folders = file.path.removeprefix(root.path).split("/")[1:-1]
    return "/".join([*folders, file_name(file)]).encode(errors="backslashreplace").decode()


def partition_values(name: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs if key}


def path_columns(name: str, settings: InputSettings, wanted: Sequence[str]) -> dict[str, str | None]:
    """`wanted` are the columns that the job names."""
    values, source_column = partition_values(name), settings.options.source_column
    # A folder such as day=1 or output=v2 is often only where a text file is kept. A server must not be sent `day`.
    if not _is_columnar(name, settings):
        values = {key: value for key, value in values.items() if not match_column(key, settings.added_columns)}
        if settings.sends_whole_rows:
            values = {key: value for key, value in values.items() if match_column(key, wanted)}
    return values | ({source_column: name} if source_column else {})


def with_path_columns(
    row_group: RowGroup, values: Mapping[str, str | None], name: str, settings: InputSettings
) -> RowGroup:
    """A row's own value wins over its folder's. In a file that people type, so does one under another spelling."""
    rows = row_group.rows
    if not values:
        return row_group
    own = rows.column_names if isinstance(rows, pa.Table) else list({key for one in rows.records for key in one})
    source_column = settings.options.source_column
    if source_column and (taken := match_column(source_column, [*own, *partition_values(name)])):
        raise InputRefused(f"{name} has a column {taken} already. Set input_options.source_column to another name.")
    if not _is_columnar(name, settings):
        values = {key: value for key, value in values.items() if match_column(key, own) in (None, key)}
    if isinstance(rows, JsonRows):
        return replace(row_group, rows=_with_members(rows, values))
    for key, value in values.items():
        if key not in own:
            rows = rows.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(row_group)))
    return replace(row_group, rows=rows)


def _is_columnar(name: str, settings: InputSettings) -> bool:
    return (settings.options.format or EXTENSIONS.get(extension(name))) in ("parquet", "arrow")


def _with_members(rows: JsonRows, values: Mapping[str, str | None]) -> JsonRows:
    """After each record's own, which stay as they were written."""
    members = {name: jsontext.dumps({name: value})[1:-1] for name, value in values.items()}
    texts, records = [], []
    for text, record in zip(rows.texts, rows.records, strict=True):
        lacking = [name for name in values if name not in record]
        own = [text[1:-1]] if record else []
        texts.append(b"{%b}" % b",".join([*own, *map(members.__getitem__, lacking)]))
        records.append(record | {name: values[name] for name in lacking})
    return JsonRows(texts, records, rows.surrogates)
