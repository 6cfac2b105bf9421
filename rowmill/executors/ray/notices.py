"""Ray prints its notices, as of a dead node, on standard output, where they would break `--json`. It has no setting."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from rowmill._util.secrets import redact

log = logging.getLogger(__name__)

RAY_THREADS = "ray_"
"""What their names start with."""


@contextmanager
def notices_to_log() -> Iterator[None]:
    """What Ray's own threads print becomes debug lines. All else reaches standard output as before."""
    usual = sys.stdout
    filtered = sys.stdout = usual and _WithoutRay(usual)
    try:
        yield
    finally:
        if sys.stdout is filtered:  # Otherwise whoever replaced it meanwhile will put it back, and it does no harm.
            sys.stdout = usual


class _WithoutRay:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not threading.current_thread().name.startswith(RAY_THREADS) or _logging.is_on:
            return self._stream.write(text)
        if text.strip():
            _logging.is_on = True
            try:
                log.debug("Ray: %s", redact(text))
            finally:
                _logging.is_on = False
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Logging(threading.local):
    """A handler of the log may itself write to standard output."""

    is_on = False


_logging = _Logging()
