"""What a mode is: how a row becomes a request, and how an answer becomes columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.data import Partition
from rowmill.job import Job
from rowmill.types import Model


class RenderedRequest(NamedTuple):
    """A row's request before it has a key. See `Request` for the first three fields."""

    body: bytes
    route: str | None = None
    attachments: bytes | None = None
    sampled: bool = False
    """Equal sampled requests are asked separately."""
    rank: int = 0
    """Requests go out by rank, lowest first, and then by body, which keeps shared prefixes together."""
    scope: str = ""
    """More that is part of this row's key, but is not sent. One line."""
    sort_from: int = 0
    """Where in the body the prompt starts. What stands before it does not count for the order."""


class PlainRequests(NamedTuple):
    """Drafts with no route, attachments or scope, for some rows of a batch."""

    positions: Sequence[int] = ()
    bodies: Iterable[tuple[bytes, int]] = ()
    """A body and its rank for each position. Lazy, since a long template makes them far larger than their rows."""
    sampled: bool = False
    sort_from: int = 0


class Mode(ABC):
    """One kind of job, bound to an input. Cheap to construct: each stage makes its own.

    Constructing one raises InputRefused when the input lacks a column that the job uses.
    """

    columns: list[str] | None
    """The input columns that `draft` reads; None for all."""
    settings: dict[str, Any]
    """All in the job that can change an answer and is in neither a draft nor the model's identity."""
    fields: list[pa.Field]
    """The columns that `read` fills, named after `output_column`. The first is `output_column` itself."""
    max_tokens = 0
    """Set when an answer that ended by itself also serves any higher limit. It is then left out of `settings`."""
    witness: bytes | None = None
    """A cheap body that any working engine answers: it tells an outage from rows that keep failing."""
    formatter = "table"
    """The formatter to use when the job names none."""

    def __init__(self, job: Job, model: Model, schema: pa.Schema, scratch: Path) -> None:
        self.job = job
        self.model = model
        self.schema = schema
        self.scratch = scratch

    def render_plain(self, batch: Partition) -> PlainRequests:
        """What `draft` would give, but faster, for any unmarked rows that cannot fail. `draft` gets the others."""
        return PlainRequests()

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:  # noqa: B027
        """Told of the rows that `draft` gets next, so that it can read what they name all at once."""

    @abstractmethod
    def draft(self, row: dict[str, Any]) -> RenderedRequest | None:
        """None when the row has nothing to ask. Raises RowError when it cannot be asked."""

    @abstractmethod
    def read(self, payload: bytes) -> tuple[Any, ...]:
        """One value for each of `fields`. Raises RowError when the answer is not of the kind that the job wants."""
