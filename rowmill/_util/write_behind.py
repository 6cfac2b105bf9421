"""Writes on a second core, while the caller makes what comes next."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any


@contextmanager
def write_behind() -> Iterator[Callable[..., None]]:
    """Gives `write(function, *arguments)`, which waits for the write before it, and raises that one's error.

    Enter it after the files, so that they close after the last write. It pays only for a function that releases the
    GIL once and for long: taking the GIL back from a busy thread can take 5 ms.
    """
    last: Future[object] | None = None

    def write(function: Callable[..., object], *arguments: Any) -> None:
        nonlocal last
        if last:
            last.result()
        last = thread.submit(function, *arguments)

    with ThreadPoolExecutor(1, "write") as thread:
        yield write
        if last:
            last.result()
