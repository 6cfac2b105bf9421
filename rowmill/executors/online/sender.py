"""Takes one request to its end, acting on the three errors in the same way for every engine."""

import asyncio
import random
import time

from rowmill._util.secrets import redact
from rowmill.engines import Engine
from rowmill.errors import RetryLater, RowError, Throttled
from rowmill.executors.checkpoints import Checkpoints
from rowmill.executors.online.concurrency import ConcurrencyLimiter
from rowmill.executors.online.health import FEW_ROWS, Health
from rowmill.executors.online.rates import RateLimiter
from rowmill.executors.payload_log import PayloadLog
from rowmill.executors.progress import Progress
from rowmill.job import Job
from rowmill.types import Answer, Request

FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 10.0


class RetryingSender:
    def __init__(
        self,
        job: Job,
        engine: Engine,
        health: Health,
        checkpoints: Checkpoints,
        progress: Progress,
        payload_log: PayloadLog | None,
    ) -> None:
        self._max_attempts = job.max_attempts
        self._engine = engine
        self._health = health
        self._checkpoints = checkpoints
        self._progress = progress
        self._payload_log = payload_log
        self._rates = RateLimiter(job)
        self.window = ConcurrencyLimiter(job.concurrency or engine.concurrency)
        self._most_in_trouble = 2 * max(self.window.most, FEW_ROWS)

    def try_admit(self) -> bool:
        """Takes a place for a new request. Rows that back off give theirs up, but only so many may pile up."""
        return self._health.rows_in_trouble < self._most_in_trouble and self.window.try_enter()

    async def ask(self, request: Request) -> str | None:
        """Takes over an admitted place. Returns why the row failed, if it did; raises EngineDown."""
        outcome, sent = await self._attempt(request)
        attempts = 1
        if isinstance(outcome, RetryLater):
            outcome, sent, attempts = await self._retry(request, outcome)
        error = None if isinstance(outcome, Answer) else redact(str(outcome))
        if error is not None:
            self._checkpoints.add_failure(request, error)
            self._progress.failed += 1
        if self._payload_log:
            shown = outcome if isinstance(outcome, Answer) else error or ""
            self._payload_log.add(request, shown, time.monotonic() - sent, attempts)
        return error

    async def _attempt(self, request: Request) -> tuple[Answer | RowError | RetryLater, float]:
        window, checkpoints = self.window, self._checkpoints
        try:
            if self._rates.limited:
                await self._wait_for_pause()
                await self._rates.take(request)
            while (sent := time.monotonic()) < window.paused_until or checkpoints.behind:
                await self._wait_for_pause()
            answer = await self._engine.infer(request)
        except RowError as error:
            self._health.responded(sent, None)
            return error, sent
        except RetryLater as error:
            if isinstance(error, Throttled):
                window.throttle(sent, error.seconds)
            self._health.failed(error)
            return error, sent
        else:
            checkpoints.add(request, answer)
            self._health.responded(sent, request)
            self._rates.settle(request, answer)
            window.widen()
            progress = self._progress
            progress.answered += 1
            progress.prompt_tokens += answer.prompt_tokens or 0
            progress.completion_tokens += answer.completion_tokens or 0
            return answer, sent
        finally:
            window.leave()

    async def _wait_for_pause(self) -> None:
        await asyncio.sleep(max(0, self.window.paused_until - time.monotonic()))
        await self._checkpoints.catch_up()

    async def _retry(self, request: Request, error: RetryLater) -> tuple[Answer | RowError | RetryLater, float, int]:
        health = self._health
        attempts, strikes, backoff = 1, 0, FIRST_BACKOFF
        health.rows_in_trouble += 1
        try:
            while True:
                last = False
                if isinstance(error, Throttled):
                    if health.is_overdue(self.window.paused_until):
                        raise health.outage(error)
                else:
                    failed_at, strikes = time.monotonic(), strikes + 1
                    await asyncio.sleep(backoff * random.uniform(0.5, 1))
                    backoff = min(_LONGEST_BACKOFF, 2 * backoff)
                    last = strikes + 1 >= self._max_attempts
                    if (last or health.is_overdue()) and not await health.works_since(failed_at, error):
                        strikes, last = 0, False
                await self.window.enter()
                self._progress.retries += 1
                outcome, sent = await self._attempt(request)
                attempts += 1
                if not isinstance(outcome, RetryLater) or (last and not isinstance(outcome, Throttled)):
                    return outcome, sent, attempts
                error = outcome
        finally:
            health.rows_in_trouble -= 1
