"""Keeps one loaded model between runs in this process.

An engine lives for one run, on that run's event loop. What it loaded, such as a vLLM process or a model's weights, is
tied to no loop, and waits here for the next engine that would load the same.
"""

import atexit
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class _Kept(NamedTuple):
    key: Hashable
    loaded: Any
    stop: Callable[[Any], None]


_lock = threading.Lock()
_kept: _Kept | None = None


class Lease(Generic[T]):
    """One engine's sole use of a loaded model. `key` is all that decides what is loaded, and how."""

    def __init__(self, key: Hashable, stop: Callable[[T], None], *, keep_warm: bool) -> None:
        self._key = key
        self._stop = stop
        self._keep_warm = keep_warm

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
        if not self._keep_warm:
            self._stop(loaded)
        elif other := _swap(_Kept(self._key, loaded, self._stop)):
            other.stop(other.loaded)


def release() -> None:
    """Stops the model that is kept, if there is one. Blocks."""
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
