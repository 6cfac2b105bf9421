"""Tries batch sizes on a job's own rows."""

import random
import time
import weakref
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from rowmill.engines.transformers.runner import Row
from rowmill.engines.transformers.session import OutOfMemory, Session
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import EngineDown, InputRefused, RowError
from rowmill.job.settings import EngineSettings
from rowmill.types import Model, Reply, Request

# Doubling stops after this many sizes in a row that gain less than this.
_PATIENCE, _GAIN = 2, 1.03


class Timing(NamedTuple):
    batch_size: int | None
    """None is the engine's own choice."""
    tokens_per_second: float
    """Of prompts and answers together, without padding."""


class Tuner:
    """Holds the model until `close`. `longest` are the input's longest requests, and `typical` a sample of all."""

    def __init__(self, settings: EngineSettings, model: Model, longest: list[Request], typical: list[Request]) -> None:
        self._session = Session(settings, model)
        self._session.open()
        self.close = weakref.finalize(self, self._session.close)
        self._runner = self._session.runner
        self.device = self._runner.checkpoint.device
        prepared = self._runner.prepare([*typical, *longest])
        self._typical, long_rows = _valid_rows(prepared[: len(typical)]), _valid_rows(prepared[len(typical) :])
        if not self._typical:
            self.close()
            raise InputRefused(f"None of the sampled rows can be asked. The first says: {prepared[0]}")
        self._longest = max([*long_rows, *self._typical], key=lambda row: row.length)
        self.longest_tokens = self._longest.length

    @property
    def tries_memory(self) -> bool:
        """A CPU that runs out of memory gets the process killed, so there the largest batch is an estimate."""
        return self.device.type != "cpu"

    def largest(self, most: int) -> int:
        """The most rows, each as long as the longest, that fit in one batch."""
        if not self.tries_memory:
            return max(1, min(most, self._runner.tokens_that_fit() // self.longest_tokens))
        fits, fails = 0, most + 1
        while fails - fits > 1:
            # Doubles until a size fails, and then bisects.
            size = min(max(1, 2 * fits), most) if fails > most else (fits + fails) // 2
            if self._fits(size):
                fits = size
            else:
                fails = size
        if not fits:
            raise EngineDown(f"A row of {self.longest_tokens} tokens does not fit on {self.device}, even alone.")
        return fits

    def timings(self, largest: int, seconds: float) -> Iterator[Timing]:
        """Doubles the size until that no longer pays. Each gets `seconds`, or one batch if that takes longer."""
        self._speed(BatchLimits(1), 0)  # The first pass through a model is much slower than the rest.
        size, best, without_gain = 1, 0.0, 0
        while without_gain < _PATIENCE and (speed := self._speed(BatchLimits(size), seconds)):
            yield Timing(size, speed)
            without_gain = 0 if speed > best * _GAIN else without_gain + 1
            best = max(best, speed)
            if size == largest:
                break
            size = min(2 * size, largest)
        if speed := self._speed(self._runner.limits(), seconds):
            yield Timing(None, speed)

    def _fits(self, size: int) -> bool:
        try:
            self._session.run_worst_case([self._longest] * size)
        except OutOfMemory:
            return False
        except RowError as error:
            raise EngineDown(f"The longest row fails: {error}") from None
        return True

    def _speed(self, limits: BatchLimits, seconds: float) -> float | None:
        """None when it runs out of memory."""
        rows = list(islice(cycle(self._typical), max(limits.rows, len(self._typical))))
        batches = list(limits.cut([row.length for row in rows]))
        if limits.tokens is None:
            batches = [batch for batch in batches if len(batch) == limits.rows]
        random.Random(0).shuffle(batches)
        tokens, start = 0, time.perf_counter()
        for batch in cycle(batches):
            try:
                tokens += self._tokens([rows[position] for position in batch])
            except OutOfMemory:
                return None
            if (elapsed := time.perf_counter() - start) >= seconds:
                break
        return tokens / elapsed

    def _tokens(self, rows: list[Row]) -> int:
        try:
            results = self._session.run_batch(rows)
        except OutOfMemory:
            raise
        except RowError as error:
            raise EngineDown(f"A sampled row fails, so its batch cannot be timed: {error}") from None
        replies = [result for result in results if isinstance(result, Reply)]
        return sum((reply.prompt_tokens or 0) + (reply.completion_tokens or 0) for reply in replies)


def _valid_rows(prepared: Sequence[list[Row] | RowError]) -> list[Row]:
    return [row for rows in prepared if not isinstance(rows, RowError) for row in rows]
