"""How a step's rows fared. Most of these are sections of the manifest."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace

from rowmill.data import Table
from rowmill.types import EMPTY, SKIPPED, Failure

_MOST_KINDS = 50
_MOST_CHARACTERS = 500


@dataclass
class RowCounts:
    """In a job of one step, each row is inferred, reused, spared, failed or empty. A repeat of one is reused."""

    total: int = 0
    inferred: int = 0
    reused: int = 0
    failed: int = 0
    empty: int = 0
    truncated: int = 0
    spared: int = 0
    """Labelled by a cascade's cheap model."""


@dataclass
class TokenCounts:
    """Of the answers that this run paid for."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    """Of the prompts', as far as the engine says."""
    reasoning: int = 0
    """Of the completions', as far as the engine says."""


@dataclass
class ErrorGroup:
    """The failed rows of one kind, with the first one's place and message."""

    rows: int
    first: str
    message: str


@dataclass
class Counts:
    """Of one step. `rows.total` is left to whoever sums the steps up."""

    rows: RowCounts = field(default_factory=RowCounts)
    tokens: TokenCounts = field(default_factory=TokenCounts)
    errors: dict[str, ErrorGroup] = field(default_factory=dict)
    """Of the rows that failed here first."""
    skipped: int = 0
    unanswered: int = 0
    warnings: list[str] = field(default_factory=list)
    """About its answers."""

    @classmethod
    def total(cls, shards: Sequence["Counts"]) -> "Counts":
        """Of the shards of a table, in order. Warnings are about all rows, so they do not add up."""
        total = cls(
            RowCounts(*map(sum, zip(*(astuple(shard.rows) for shard in shards), strict=True))),
            TokenCounts(*map(sum, zip(*(astuple(shard.tokens) for shard in shards), strict=True))),
            skipped=sum(shard.skipped for shard in shards),
            unanswered=sum(shard.unanswered for shard in shards),
        )
        for shard in shards:
            for kind, group in shard.errors.items():
                total.errors.setdefault(total._listed_as(kind), replace(group, rows=0)).rows += group.rows
        return total

    def add_failure(self, table: Table, row: int, failure: Failure, *, is_carried: bool = False) -> None:
        if failure == EMPTY:
            self.rows.empty += 1
        elif failure == SKIPPED:
            self.skipped += 1
        elif failure.is_unanswered:
            self.unanswered += 1
        else:
            self.rows.failed += 1
            if not is_carried:
                self._add_error(table, row, failure)

    def _add_error(self, table: Table, row: int, failure: Failure) -> None:
        kind = self._listed_as(failure.kind)
        if kind not in self.errors:
            self.errors[kind] = ErrorGroup(rows=0, first=table.place(row), message=str(failure)[:_MOST_CHARACTERS])
        self.errors[kind].rows += 1

    def _listed_as(self, kind: str) -> str:
        return kind if kind in self.errors or len(self.errors) < _MOST_KINDS else "other"
