"""Tells an outage, which is nobody's fault, from a row that keeps failing."""

import asyncio
import logging
import math
import time

from rowmill._util.humanize import duration
from rowmill.engines import Engine
from rowmill.errors import EngineDown, RetryLater, RowError, Unreachable
from rowmill.types import Request

log = logging.getLogger(__name__)

_OUTAGE_SECONDS, _NEVER_REACHED_SECONDS = 600.0, 30.0
_CHECK_SECONDS = 1.0
_WARNING_SECONDS = 60.0
FEW_ROWS = 8


class Health:
    """A row is blamed only on evidence that the engine works: an answer to something sent after the row failed.

    Where no other row is left to give that evidence, one request is sent for it, and its answer thrown away: the mode's
    `health_check` if it has one, else a request that was answered before.
    """

    def __init__(
        self, engine: Engine, timeout: float | None, health_check: Request | None, answered: Request | None
    ) -> None:
        self._engine = engine
        self._timeout = timeout
        self._health_check = health_check
        self._answered = answered
        self._proven_at = 0.0
        self._reached = False
        self._trouble_since: float | None = None
        self._check_failed_at = self._warned_at = -math.inf
        self._asking = asyncio.Lock()
        self.rows_in_trouble = 0

    def responded(self, sent: float, answered: Request | None) -> None:
        """The engine answered a request, or refused it."""
        if sent > self._proven_at:
            self._proven_at = sent
        self._answered = answered or self._answered
        self._trouble_since, self._reached = None, True

    def failed(self, error: RetryLater) -> None:
        now = time.monotonic()
        no_connection = isinstance(error, Unreachable) and error.failure.status is None
        self._reached |= not no_connection
        self._trouble_since = self._trouble_since or now
        level = logging.WARNING if now - self._warned_at > _WARNING_SECONDS else logging.DEBUG
        self._warned_at = now if level == logging.WARNING else self._warned_at
        log.log(level, "Trying again, for up to %s if nothing gets through. %s", duration(self._patience), error)

    def is_overdue(self, at: float = 0.0) -> bool:
        """Whether nothing has got through for the whole of the outage time-out, or will have by `at`."""
        since = self._trouble_since
        return since is not None and max(at, time.monotonic()) - since > self._patience

    def outage(self, error: RetryLater) -> EngineDown:
        return EngineDown(
            f"No request got through within outage_timeout ({duration(self._patience)}), so no row is blamed. "
            f"The last error was: {error}\nCheck the server and url, then run again: stored answers are kept."
        )

    async def works_since(self, failed_at: float, error: RetryLater) -> bool:
        """Raises EngineDown when it does not, and has not for too long."""
        async with self._asking:
            if self._proven_at > failed_at:
                return True
            # A server that does respond, about only a few rows, is not sent someone's real request a second time.
            if not self._health_check and self.rows_in_trouble < FEW_ROWS and not isinstance(error, Unreachable):
                return True
            check = self._health_check or self._answered
            if check and time.monotonic() - self._check_failed_at > _CHECK_SECONDS:
                sent = time.monotonic()
                try:
                    await self._engine.infer(check)
                except RowError:
                    pass
                except RetryLater:
                    self._check_failed_at = time.monotonic()
                if self._check_failed_at < sent:
                    self.responded(sent, None)
                    return True
            if self.is_overdue():
                raise self.outage(error)
            return False

    @property
    def _patience(self) -> float:
        return self._timeout or (_OUTAGE_SECONDS if self._reached else _NEVER_REACHED_SECONDS)
