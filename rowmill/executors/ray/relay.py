"""Carries a worker's log lines and errors to the driver, without their secrets."""

import logging
import traceback
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from rowmill._util.event_loop import first_cause
from rowmill._util.secrets import redact
from rowmill.errors import RowmillError

_MOST_LINES = 10_000


class LogLine(NamedTuple):
    logger: str
    level: int
    text: str


class LogCollector(logging.Handler):
    """Once made, it gets all of this process's `rowmill` lines, and Ray's log files get none. Only for a worker."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=_MOST_LINES)
        logger = logging.getLogger("rowmill")
        logger.handlers, logger.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(LogLine(record.name, record.levelno, redact(self.format(record))))

    def take(self) -> list[LogLine]:
        """The lines since the last call."""
        return [self._lines.popleft() for _ in range(len(self._lines))]


def replay(lines: Iterable[LogLine], prefix: str = "") -> None:
    for line in lines:
        logging.getLogger(line.logger).log(line.level, "%s%s", prefix, line.text)


def portable(error: BaseException) -> Exception:
    """The error without its secrets, and without any class that the driver may lack.

    Return it instead of raising it: Ray would wrap it, and log it with its causes.
    """
    error = first_cause(error)
    if isinstance(error, RowmillError):
        return type(error)(redact(str(error)))
    if isinstance(error, OSError):
        return OSError(redact(str(error)))
    return RuntimeError(f"A Ray worker failed:\n{redact(''.join(traceback.format_exception(error)))}")
