"""Keeps one loaded model between a run's steps, and between runs in this process.

An engine lives for one step, on its own event loop. What it loaded, such as a vLLM process or a model's weights, is
tied to no loop, and waits here for the next engine that would load the same.
"""

import asyncio
import atexit
import logging
import threading
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from rowmill.job.settings import Hold

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.05


class _Kept(NamedTuple):
    key: Hashable
    loaded: Any
    stop: Callable[[Any], None]
    held_for: Hold | None
    """None when a caller asked to keep it."""


_lock = threading.RLock()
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

    def __init__(self, key: Hashable, stop: Callable[[T], None], *, keep_warm: bool, held_for: Hold | None) -> None:
        self._held_for = held_for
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
        self._keep_warm |= kept.held_for is None  # Only `release` or another model ends what an earlier run kept.
        return kept.loaded

    def give_back(self, loaded: T) -> None:
        """Keeps it for the next step or run, or stops it. Blocks."""
        if not (self._keep_warm or self._held_for) or _releases != self._releases_before:
            self._stop(loaded)
        elif other := _swap(_Kept(self._key, loaded, self._stop, None if self._keep_warm else self._held_for)):
            other.stop(other.loaded)


def release() -> None:
    """Stops the model that is kept, if there is one. Blocks. One that a run is using stops when that run ends."""
    global _releases
    _releases += 1
    if kept := _swap(None):
        kept.stop(kept.loaded)


def release_held(run: str, model: str | None = None) -> None:
    """Stops the model that is kept only for this run's later steps, if it is this model or none is named. Blocks."""
    with _lock:
        hold = _kept.held_for if _kept else None
        kept = _swap(None) if hold and hold.run == run and model in (None, hold.model) else None
    if kept:
        kept.stop(kept.loaded)


def _swap(new: _Kept | None) -> _Kept | None:
    global _kept
    with _lock:
        old, _kept = _kept, new
        atexit.unregister(release)
        if new:
            atexit.register(release)
    return old
