"""The share of rows that failed, which the failure budget judges, through steps that drop and repeat rows.

It is kept as counts, so that the shards of a table add up to the same share as the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Baseline:
    """The failures that a table had when its rows were last dropped, repeated or collected."""

    rows: int = 0
    """How many of its rows had failed."""
    sources: tuple["Tally", ...] = ()
    """They count as the highest share of these, which is not their share of the table's own rows."""

    @property
    def share(self) -> Fraction:
        return max((source.share for source in self.sources), default=Fraction(0))

    @classmethod
    def total(cls, shards: Sequence["Baseline"]) -> "Baseline":
        sources = zip(*(shard.sources for shard in shards), strict=True)
        return cls(sum(shard.rows for shard in shards), tuple(map(Tally.total, sources)))


@dataclass(frozen=True)
class Tally:
    rows: int
    failed: int
    baseline: Baseline

    @property
    def share(self) -> Fraction:
        """The baseline's, and the share of these rows that has failed since."""
        since = Fraction(max(0, self.failed - self.baseline.rows), self.rows or 1)
        return min(Fraction(1), self.baseline.share + since)

    @classmethod
    def total(cls, shards: Sequence["Tally"]) -> "Tally":
        rows, failed = sum(shard.rows for shard in shards), sum(shard.failed for shard in shards)
        return cls(rows, failed, Baseline.total([shard.baseline for shard in shards]))
