from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from rowmill._util import jsontext
from rowmill.data.cells import conform, take, to_arrow, to_python
from rowmill.data.sizes import row_bytes
from rowmill.types import EMPTY, Failure


class Status(Enum):
    OK = "ok"
    FAILED = "failed"
    EMPTY = "empty"
    """The row had nothing to ask."""


@dataclass
class Partition:
    """Consecutive rows of a table."""

    start: int
    """The id of its first row."""
    rows: int
    schema: pa.Schema
    """The asked columns, under the table's types."""
    failures: dict[int, Failure]
    """Why a row's status is not OK, by its index within the partition."""
    cells: dict[str, pa.ChunkedArray]
    """The asked columns that are held as Arrow, under their own file's types. They win over `written`."""
    written: bytes | None = None
    """Rows that came as JSON, one a line, as they were written."""
    added: tuple[str, ...] = ()
    """The asked columns that came from `Table.extended`."""
    whole: bool = True
    """Whether every column was asked for."""
    parents: Sequence[int] | None = None
    """For each row, the id of the row of `Table.parent` that it was made from."""

    def __len__(self) -> int:
        return self.rows

    @property
    def ids(self) -> range:
        return range(self.start, self.start + self.rows)

    def status(self, index: int) -> Status:
        if index not in self.failures:
            return Status.OK
        return Status.EMPTY if self.failures[index] == EMPTY else Status.FAILED

    def slice(self, low: int, high: int) -> "Partition":
        """The rows from index `low` up to `high`."""
        return replace(
            self,
            start=self.start + low,
            rows=high - low,
            failures={index - low: failure for index, failure in self.failures.items() if low <= index < high},
            cells={name: column[low:high] for name, column in self.cells.items()},
            written=b"\n".join(self._lines[low:high]) if self.written else None,
            parents=self.parents[low:high] if self.parents else None,
        )

    def take(self, positions: NDArray[np.int64], start: int) -> "Partition":
        """The values of the rows at these indexes, as rows with ids from `start`."""
        cells = {name: take(column, positions) for name, column in self.cells.items()}
        written = b"\n".join(map(self._lines.__getitem__, positions.tolist())) if self.written else None
        return replace(self, start=start, rows=len(positions), failures={}, cells=cells, written=written, parents=None)

    def narrowed(self) -> "Partition":
        """The same, where rows that came as JSON have only the asked columns."""
        if self.written is None:
            return self
        names = [name for name in self.schema.names if name not in self.cells]
        records = ({name: record[name] for name in names if name in record} for record in self._parsed)
        return replace(self, written=b"\n".join(map(jsontext.dumps_for_loads, records)))

    def row_bytes(self) -> NDArray[np.int64]:
        sizes = np.array(list(map(len, self._lines)), np.int64) if self.written else np.zeros(self.rows, np.int64)
        for column in self.cells.values():
            sizes += row_bytes(column)
        return sizes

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
        """The asked columns under the table's types."""
        if not self.schema.names:
            return pa.table({"": pa.nulls(self.rows)}).select([])
        return pa.Table.from_arrays([self._column(field) for field in self.schema], schema=self.schema)

    def _column(self, field: pa.Field) -> pa.ChunkedArray | pa.Array:
        if field.name in self.cells:
            return conform(self.cells[field.name], field.type)
        return to_arrow(self.values(field.name), field.type) if self.written else pa.nulls(self.rows, field.type)

    @cached_property
    def _lines(self) -> list[bytes]:
        return self.written.split(b"\n") if self.written else []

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
        return [jsontext.loads(line) for line in self._lines]


def as_records(columns: dict[str, list[Any]], rows: int) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in repeat(None, rows)]
    for name, values in columns.items():
        for record, value in zip(records, values, strict=True):
            record[name] = value
    return records
