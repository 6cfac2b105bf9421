from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import orjson
import pyarrow as pa

from rowmill.datasets import jsontext
from rowmill.datasets.cells import conform, to_arrow, to_python


@dataclass
class Batch:
    """Consecutive rows of a snapshot."""

    start: int
    """The number of its first row, from 0."""
    rows: int
    schema: pa.Schema
    """The asked columns, under the snapshot's types."""
    problems: dict[int, str]
    """Why a row is marked, by its index within the batch."""
    cells: dict[str, pa.ChunkedArray]
    """The asked columns that are held as Arrow, under their own file's types. They win over `written`."""
    written: bytes | None = None
    """Rows that came as JSON, one a line, as they were written."""
    added: tuple[str, ...] = ()
    """The asked columns that came from `Snapshot.extended`."""
    whole: bool = True
    """Whether every column was asked for."""

    def __len__(self) -> int:
        return self.rows

    def records(self) -> list[dict[str, Any]]:
        """Python values of the asked columns. A key is missing where its JSON row or its file lacks it."""
        if self.written is None:
            return as_records({name: to_python(cells) for name, cells in self.cells.items()}, self.rows)
        if self.whole:
            records = self._parse()
        else:
            names = self.schema.names
            records = [{name: record[name] for name in names if name in record} for record in self._parsed]
        for name, cells in self.cells.items():
            for record, value in zip(records, to_python(cells), strict=True):
                record[name] = value
        return records

    def values(self, name: str) -> list[Any]:
        """Python values of one column, with None where it is missing."""
        if name in self.cells:
            return to_python(self.cells[name])
        return [record.get(name) for record in self._parsed] if self.written else [None] * self.rows

    def arrow(self) -> pa.Table:
        """The asked columns under the snapshot's types."""
        if not self.schema.names:
            return pa.table({"": pa.nulls(self.rows)}).select([])
        return pa.Table.from_arrays([self._column(field) for field in self.schema], schema=self.schema)

    def _column(self, field: pa.Field) -> pa.ChunkedArray | pa.Array:
        if field.name in self.cells:
            return conform(self.cells[field.name], field.type)
        return to_arrow(self.values(field.name), field.type) if self.written else pa.nulls(self.rows, field.type)

    @cached_property
    def _parsed(self) -> list[dict[str, Any]]:
        return self._parse()

    def _parse(self) -> list[dict[str, Any]]:
        assert self.written is not None
        if not jsontext.has_huge_integer(self.written):
            try:
                return orjson.loads(b"[%b]" % self.written.replace(b"\n", b","))
            except orjson.JSONDecodeError:
                pass
        return [jsontext.loads(line) for line in self.written.split(b"\n")]


def as_records(columns: dict[str, list[Any]], rows: int) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in repeat(None, rows)]
    for name, values in columns.items():
        for record, value in zip(records, values, strict=True):
            record[name] = value
    return records
