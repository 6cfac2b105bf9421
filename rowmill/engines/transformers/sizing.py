"""Which of the waiting rows go through the model together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass
class BatchLimits:
    rows: int
    tokens: int | None = None
    """The most tokens in a batch, with padding and room for the answers. A longer row goes alone."""
    padding: float = 1.0
    """The largest share of a batch that may be padding."""
    free_padding: int = 0
    """This many tokens of padding cost less than another pass through the model."""

    def choose(self, lengths: Sequence[int]) -> list[int]:
        """The positions of the first row, which has waited longest, and of those that are about as long."""
        return next(batch for batch in self.cut(lengths) if 0 in batch)

    def cut(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """All positions in batches, the longest rows first."""
        batch: list[int] = []
        longest = padding = 0
        for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            length = lengths[position]
            if batch and not self._allows(len(batch) + 1, longest, padding + longest - length):
                yield batch
                batch = []
            if not batch:
                longest, padding = length, 0
            batch.append(position)
            padding += longest - length
        if batch:
            yield batch

    def halve(self, rows: int, longest: int) -> None:
        """A batch of this shape ran out of memory. Shorter rows may still go in larger numbers."""
        half = rows * longest // 2
        self.tokens = min(half, self.tokens or half)

    def _allows(self, rows: int, longest: int, padding: int) -> bool:
        tokens = rows * longest
        fits = rows <= self.rows and (self.tokens is None or tokens <= self.tokens)
        return fits and padding <= max(self.free_padding, self.padding * tokens)
