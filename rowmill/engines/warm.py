"""Keeps one loaded model between runs in this process.

An engine lives for one run, on that run's event loop. What it loaded, such as a vLLM process or a model's weights, is
tied to no loop, and waits here for the next engine that would load the same.
"""

import asyncio
import atexit
import logging
import threading
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, Generic, NamedTuple, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.05


class _Kept(NamedTuple):
    key: Hashable
    loaded: Any
    stop: Callable[[Any], None]


_lock = threading.Lock()
_kept: _Kept | None = None
_releases = 0
_turn = threading.Lock()


@asynccontextmanager
async def turn(*, keep_warm: bool) -> AsyncIterator[None]:
    """Once a model is to be kept, runs that overlap use the device one after another, so none loads a second copy."""
    with _lock:
        takes_turns = keep_warm or _kept is not None or _turn.locked()
    if not takes_turns:
        yield
        return
    if _turn.locked():
        log.info("Waiting for another call to finish with the kept model.")
    # Each run has an event loop of its own, and must be able to give up waiting.
    while not _turn.acquire(blocking=False):
        await asyncio.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        _turn.release()


class Lease(Generic[T]):
    """One engine's sole use of a loaded model. `key` is all that decides what is loaded, and how."""

    def __init__(self, key: Hashable, stop: Callable[[T], None], *, keep_warm: bool) -> None:
        self._key = key
        self._stop = stop
        self._keep_warm = keep_warm
        self._releases_before = _releases

    def take(self) -> T | None:
        """What was kept under this key, if anything. Any other model is stopped, to free its device. Blocks."""
        kept = _swap(None)
        if kept is None:
            return None
        if kept.key != self._key:
            kept.stop(kept.loaded)
            return None
        self._keep_warm = True  # Only `release` or another model ends what an earlier run kept.
        return kept.loaded

    def give_back(self, loaded: T) -> None:
        """Keeps it for the next run, or stops it. Blocks."""
        if not self._keep_warm or _releases != self._releases_before:
            self._stop(loaded)
        elif other := _swap(_Kept(self._key, loaded, self._stop)):
            other.stop(other.loaded)


def release() -> None:
    """Stops the model that is kept, if there is one. Blocks. One that a run is using stops when that run ends."""
    global _releases
    _releases += 1
    if kept := _swap(None):
        kept.stop(kept.loaded)


def _swap(new: _Kept | None) -> _Kept | None:
    global _kept
    with _lock:
        old, _kept = _kept, new
        atexit.unregister(release)
        if new:
            atexit.register(release)
    return old
