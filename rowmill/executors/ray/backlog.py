"""The chunks that no replica holds, and which of them a replica should take next."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from rowmill.plan import Chunk


@dataclass(eq=False)
class Work:
    chunk: Chunk
    """What is left to ask of it."""
    position: int
    """The chunk's position in the plan. The canary's is adjacent to no other."""
    announced: bool = False
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    """Set by its task, before which no replica may begin it."""
    done: bool = False

    @property
    def rows(self) -> int:
        return self.chunk.to_ask


class Backlog:
    """Neighbouring chunks share prefixes, so each replica works through a stretch of the plan of its own."""

    def __init__(self, works: Iterable[Work]) -> None:
        self._waiting: dict[int, Work] = {}
        self.rows = 0
        for work in works:
            self.put(work)

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, work: Work) -> None:
        self._waiting[work.position] = work
        self.rows += work.rows

    def take(self, last: int | None, others: Iterable[int | None]) -> Work:
        """`last` is the position that this replica took last, and `others` are those of the other replicas."""
        position = last + 1 if last is not None and last + 1 in self._waiting else self._new_stretch(set(others))
        work = self._waiting.pop(position)
        self.rows -= work.rows
        return work

    def _new_stretch(self, heads: set[int | None]) -> int:
        """The start of the longest stretch to be had: all of one that nobody is heading into, else its second half."""
        offers = []
        for start in (position for position in self._waiting if position - 1 not in self._waiting):
            end = start + 1
            while end in self._waiting:
                end += 1
            first = (start + end) // 2 if start - 1 in heads else start
            offers.append((first - end, first))
        return min(offers)[1]
