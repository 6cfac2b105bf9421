"""A table whose rows are taken from another, in order, each any number of times.

It holds only their ids. A copy of a long text for each of its parts would grow with the square of its length.
"""

import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowmill.data.failure_share import Baseline
from rowmill.data.partition import Partition
from rowmill.data.sizes import BATCH_ROWS, spans
from rowmill.data.table import LINES, Origin, Table, json_lines, write_marks

Ids = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class TakenTable(Table):
    parent: Table
    parts: str | None = None
    """The name of the step that made its rows, if they are parts of their parents."""

    def origins(self) -> Iterator[Origin]:
        return self.parent.origins()

    def place(self, row: int, origin: Origin | None = None) -> str:
        parents = self.parent_ids()
        place = self.parent.place(int(parents[row]))
        if self.parts is None:
            return place
        first, end = _children(parents, parents[row])
        return f"{place}, {self.parts} {row - first + 1} of {end - first}"

    def parent_ids(self) -> Ids:
        """For looking up a few: the pages that are read count as the process's memory."""
        return np.memmap(Path(self.folder, LINES), np.int64, "r") if self.rows else np.zeros(0, np.int64)

    def added_names(self) -> list[str]:
        return [*self.parent.added_names(), *super().added_names()]

    def _stored_schema(self) -> pa.Schema:
        return self.parent.schema

    def _stored(self, origin: Origin, columns: list[str] | None) -> Generator[Partition, None, None]:
        start = 0
        for partition in replace(self.parent, marks=()).partitions(columns) if self.rows else ():
            if start == self.rows:
                return
            if self.parts and columns is not None:
                partition = partition.narrowed()  # Or each part would parse its parent's whole line of JSON.
            sizes = partition.row_bytes() if self.parts else np.zeros(len(partition), np.int64)
            while len(positions := self._positions_in(partition, start)):
                for low, high in spans(sizes[positions]):
                    yield partition.take(positions[low:high], start + low)
                start += len(positions)

    def _positions_in(self, partition: Partition, start: int) -> Ids:
        """Of the parents of the next rows from `start`, as far as they are in this partition."""
        parents = np.asarray(self.lines(start, BATCH_ROWS), np.int64)
        return parents[: np.searchsorted(parents, partition.ids.stop)] - partition.start


class Taker:
    """Makes a TakenTable from ids, which come in order."""

    def __init__(self, scratch: Path) -> None:
        scratch.mkdir(parents=True, exist_ok=True)
        self._lines = Path(tempfile.mkdtemp(prefix="table-", dir=scratch), LINES)
        self._lines.touch()
        self.rows = 0

    def add(self, ids: Ids) -> None:
        with self._lines.open("ab") as file:
            file.write(ids.astype(np.int64).tobytes())
        self.rows += len(ids)

    def finish(self, parent: Table, parts: str | None = None) -> TakenTable:
        """Each row has the failures of its parent."""
        folder = str(self._lines.parent)
        table = TakenTable(folder, self.rows, parent.digest, parent.files, parent=parent, parts=parts)
        parents = table.parent_ids()

        def inherited(path: str) -> str:
            return write_marks(folder, _for_children(json_lines(path), parents))

        table = replace(
            table,
            marks=tuple(map(inherited, parent.marks)),
            failed_values=tuple(replace(one, marks=inherited(one.marks)) for one in parent.failed_values),
        )
        return table.with_baseline(parent)


def first_rows(table: Table, rows: int, scratch: Path) -> TakenTable:
    taker = Taker(scratch)
    taker.add(np.arange(min(rows, table.rows)))
    # The failures of the rows that are left out say nothing of these.
    return replace(taker.finish(table), baseline=Baseline())


def ancestor_ids(table: Table, ids: Ids, ancestor: Table | None = None) -> Ids:
    """The rows of `ancestor`, by default the input, that these rows were made from."""
    while table.parent and not (ancestor and table.folder == ancestor.folder):
        if isinstance(table, TakenTable):  # Any other has one row for each of its parent's.
            ids = np.array(table.parent_ids()[ids])
        table = table.parent
    return ids


def _children(parents: Ids, parent: int) -> tuple[int, int]:
    return int(parents.searchsorted(parent)), int(parents.searchsorted(parent, "right"))


def _for_children(marks: Iterable[list[Any]], parents: Ids) -> Iterator[list[Any]]:
    return ([row, *failure] for parent, *failure in marks for row in range(*_children(parents, parent)))
