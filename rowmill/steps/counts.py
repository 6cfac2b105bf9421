"""How a step's rows fared. Each of these is a section of the manifest."""

from dataclasses import dataclass, field

from rowmill.data import Table
from rowmill.types import EMPTY, Failure

_MOST_KINDS = 50
_MOST_CHARACTERS = 500


@dataclass
class RowCounts:
    """Each row is inferred, reused, failed or empty. A repeat of an inferred row counts as reused."""

    total: int = 0
    inferred: int = 0
    reused: int = 0
    failed: int = 0
    empty: int = 0
    truncated: int = 0


@dataclass
class TokenCounts:
    """Of the answers that this run paid for."""

    prompt: int = 0
    completion: int = 0


@dataclass
class ErrorGroup:
    """The failed rows of one kind, with the first one's place and message."""

    rows: int
    first: str
    message: str


@dataclass
class Counts:
    rows: RowCounts = field(default_factory=RowCounts)
    tokens: TokenCounts = field(default_factory=TokenCounts)
    errors: dict[str, ErrorGroup] = field(default_factory=dict)

    def add_failure(self, table: Table, row: int, failure: Failure) -> None:
        if failure == EMPTY:
            self.rows.empty += 1
            return
        self.rows.failed += 1
        kind = failure.kind if failure.kind in self.errors or len(self.errors) < _MOST_KINDS else "other"
        if kind not in self.errors:
            self.errors[kind] = ErrorGroup(rows=0, first=table.place(row), message=str(failure)[:_MOST_CHARACTERS])
        self.errors[kind].rows += 1
