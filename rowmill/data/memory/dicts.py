"""Lists of dicts, and any other iterable of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import orjson

from rowmill.data.memory.base import Original, Reading, column_name
from rowmill.data.memory.python_columns import row_group
from rowmill.data.memory.python_values import Unreadable, plain_cell, python_bytes
from rowmill.data.memory.table_columns import callers_objects, changed_names, is_formatted, of_input, python_columns
from rowmill.data.readers.base import Broken, JsonRows, RowGroup, refuse_repeated
from rowmill.data.sizes import BATCH_BYTES, BATCH_ROWS
from rowmill.data.table import Table

_ROWS_AT_ONCE = BATCH_ROWS // 4


class OriginalList(Original):
    def __init__(self, items: Sequence[Any]) -> None:
        self.records = [dict(item) if isinstance(item, Mapping) else {} for item in items]

    def objects(self, rows: int) -> dict[str, list[Any]]:
        records = self.records[:rows]
        return {column_name(key): [record.get(key) for record in records] for key in _keys(records)}


def read(items: Iterable[Any], reading: Reading) -> Iterator[RowGroup]:
    # Copied as they come, since a generator may fill one dict again and again.
    remaining = (dict(item) if isinstance(item, Mapping) else item for item in islice(items, reading.limit))
    start = 0
    while taken := _take(remaining):
        records = [item if isinstance(item, dict) else {} for item in taken]
        group = _row_group(records, range(start, start + len(records)), reading)
        for index, item in enumerate(taken):
            if not isinstance(item, dict):
                group.broken[index] = Broken(f"it is of type {type(item).__name__}", "Give a dict for each row.")
        yield group
        start += len(records)


def _take(items: Iterator[Any]) -> list[Any]:
    taken, size = [], 0
    for item in islice(items, _ROWS_AT_ONCE):
        taken.append(item)
        size += python_bytes(item)
        if size >= BATCH_BYTES // 2:
            break
    return taken


def _row_group(records: list[dict[Any, Any]], rows: range, reading: Reading) -> RowGroup:
    keys = _keys(records)
    refuse_repeated([column_name(key) for key in keys], reading.name)
    names = {key: column_name(key) for key in keys}
    if json_rows := _as_json(records, names, reading.used(list(names.values()))):
        return RowGroup(json_rows, rows)
    return row_group({name: [record.get(key) for record in records] for key, name in names.items()}, rows, reading)


def _as_json(records: list[dict[Any, Any]], names: dict[Any, str], used: set[str]) -> JsonRows | None:
    """The records as a JSON Lines file has them, each with its own keys. None unless JSON holds them exactly."""
    texts, plain_records = [], []
    for record in records:
        try:
            plain = {names[key]: plain_cell(value, is_used=names[key] in used) for key, value in record.items()}
            text = orjson.dumps(plain, option=orjson.OPT_PASSTHROUGH_DATETIME)
        except (Unreadable, TypeError):
            return None
        if orjson.loads(text) != plain:  # orjson writes an infinity as null.
            return None
        texts.append(text)
        plain_records.append(plain)
    return JsonRows(texts, plain_records, surrogates=False)


def _keys(records: Iterable[dict[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(chain.from_iterable(records)))


def to_list(table: Table, original: Original) -> list[dict[str, Any]]:
    """The rows as new dicts. A caller's dicts keep their keys and their values."""
    if isinstance(original, OriginalList) and not is_formatted(table):
        records = [dict(record) for record in of_input(original.records, table)]
        columns = python_columns(table, changed_names(table))
    else:
        records = [record for partition in table.partitions() for record in partition.records()]
        columns = callers_objects(table, original)
    for name, values in columns.items():
        for record, value in zip(records, values, strict=True):
            record[name] = value
    return [{name: record.get(name) for name in table.selected} for record in records] if table.selected else records
