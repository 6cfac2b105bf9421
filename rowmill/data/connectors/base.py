"""What a connector reads and writes."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import ClassVar

import pyarrow as pa

from rowmill._util.files import Location
from rowmill.data.sizes import BATCH_BYTES, BATCH_ROWS
from rowmill.data.table import Table


class TableInput(ABC):
    options: ClassVar[tuple[str, ...]]
    """The input_options that apply to it."""
    kind: ClassVar[str]
    """For messages, as in `a Delta table`."""
    version: str | int | None = None
    """What `read` has read, if the table has versions."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Short, and the same wherever the job is run from."""

    @abstractmethod
    def read(self, limit: int | None) -> Generator[pa.RecordBatch, None, None]:
        """At least one batch, which may have no rows. It need not stop at the limit. Raises InputRefused."""

    def folder(self) -> Location:
        """What the relative paths in its cells start from."""
        return Location.of(".")


class TableOutput(ABC):
    @property
    @abstractmethod
    def url(self) -> str:
        """Without credentials."""

    @abstractmethod
    def refuse_unwritable(self) -> None:
        """Raises StorageError or BadJob, and changes nothing."""

    @abstractmethod
    def refuse_names(self, names: list[str]) -> None:
        """Raises BadJob for columns that it cannot have."""

    def rehearse(self, names: list[str] | None) -> None:
        """Raises what `replace` would for rows with these columns, or with unknown ones. The input has been read."""
        self.refuse_names(names or [])

    @abstractmethod
    def replace(self, rows: Table) -> int | None:
        """A reader sees all of the old rows or all of the new. Returns the new version, if the table has versions."""


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    """Gives the columns of a table that may have no rows."""
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema)


def rows_at_once(row_bytes: float) -> int:
    """For a library that sizes its batches in rows, of which each may hold an image."""
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / max(row_bytes, 1))))


def cause_of(error: BaseException) -> str:
    """A library's message on one line, without the backtrace that Rust adds."""
    return " ".join(str(error).partition("\n   0: ")[0].split()).rstrip(".")[:1000] or type(error).__name__
