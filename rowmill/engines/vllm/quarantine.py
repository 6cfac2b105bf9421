"""Finds the request that kills an engine, by running those that were present at each crash in ever smaller groups."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# The first crash may be chance. Each step costs a restart, and narrower steps leave the engine idle for longer.
_WIDTHS = (math.inf, math.inf, 16, 1)
ALONE = len(_WIDTHS) - 1


class Quarantine:
    def __init__(self) -> None:
        self._inside: Counter[int] = Counter()
        self._waiting: Counter[int] = Counter()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def admit(self, crashes: int) -> AsyncIterator[None]:
        """Holds a place for a request that was in flight at this many crashes. The most suspect go first."""
        level = min(crashes, ALONE) if crashes > 1 else 0
        self._waiting[level] += 1
        try:
            while not self._has_room(level):
                await self._changed.wait()
        finally:
            self._waiting[level] -= 1
        self._inside[level] += 1
        try:
            yield
        finally:
            self._inside[level] -= 1
            self._changed.set()
            self._changed.clear()

    def _has_room(self, level: int) -> bool:
        for other in range(len(_WIDTHS)):
            if (other != level and self._inside[other]) or (other > level and self._waiting[other]):
                return False
        return self._inside[level] < _WIDTHS[level]
