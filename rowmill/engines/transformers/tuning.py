"""Tries batch sizes on a job's own rows."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from rowmill.engines.transformers.engine import OutOfMemory, load_runner, run_batch
from rowmill.engines.transformers.runner import Row
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import EngineDown, InputRefused, RowError
from rowmill.job import Job
from rowmill.types import Answer, Model, Request

# Doubling stops after this many sizes in a row that gain less than this.
_PATIENCE, _GAIN = 2, 1.03


class Timing(NamedTuple):
    batch_size: int | None
    """None is the engine's own choice."""
    tokens_per_second: float
    """Of prompts and answers together, without padding."""


class Tuner:
    """Loads the model. `longest` are the input's longest requests, and `typical` a random sample of all."""

    def __init__(self, job: Job, model: Model, longest: list[Request], typical: list[Request]) -> None:
        self._runner = load_runner(job, model, threading.Event())
        self.device = self._runner.checkpoint.device
        prepared = self._runner.prepare([*typical, *longest])
        self._typical, long_rows = _askable(prepared[: len(typical)]), _askable(prepared[len(typical) :])
        if not self._typical:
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
            size = min(max(1, 2 * fits), most) if fails > most else (fits + fails) // 2
            fits, fails = (size, fails) if self._fits(size) else (fits, size)
        if not fits:
            raise EngineDown(f"A row of {self.longest_tokens} tokens does not fit on {self.device}, even alone.")
        return fits

    def timings(self, largest: int, seconds: float) -> Iterator[Timing]:
        """Doubles the size until that no longer pays. Each gets `seconds`, or one batch if that takes longer."""
        self._speed(BatchLimits(1), 0)  # The first pass through a model is much slower than the rest.
        size, best, idle = 1, 0.0, 0
        while idle < _PATIENCE and (speed := self._speed(BatchLimits(size), seconds)):
            yield Timing(size, speed)
            best, idle = max(best, speed), 0 if speed > best * _GAIN else idle + 1
            if size == largest:
                break
            size = min(2 * size, largest)
        if speed := self._speed(self._runner.limits(), seconds):
            yield Timing(None, speed)

    def _fits(self, size: int) -> bool:
        try:
            run_batch(self._runner, [self._longest] * size, None)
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
            results = run_batch(self._runner, rows, lambda row, answer: None)
        except OutOfMemory:
            raise
        except RowError as error:
            raise EngineDown(f"A sampled row fails, so its batch cannot be timed: {error}") from None
        answers = [result for result in results if isinstance(result, Answer)]
        return sum((answer.prompt_tokens or 0) + (answer.completion_tokens or 0) for answer in answers)


def _askable(prepared: Sequence[list[Row] | RowError]) -> list[Row]:
    return [row for rows in prepared if not isinstance(rows, RowError) for row in rows]
