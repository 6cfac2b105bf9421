"""The event loop that inference runs on."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

# A signal that the kernel hands to another thread does not end a wait on this one.
_WAKE_SECONDS = 0.1


def run_until_signal(work: Coroutine[Any, Any, T]) -> T:
    """On Ctrl-C or SIGTERM, cancels the work and lets it clean up. A second signal does not wait.

    A signal's handler raises at an arbitrary line of the main thread, where it could drop answers that have arrived, so
    the loop has a thread of its own. That also lets the caller have a running loop, as a notebook has. The handlers
    stay as they are: without its own, Prefect takes Cancel for a crash.
    """
    loop, ended = uvloop.new_event_loop(), threading.Event()
    task = loop.create_task(work, context=copy_context())

    def drive() -> None:
        with suppress(BaseException), asyncio.Runner(loop_factory=lambda: loop):  # The task keeps its error.
            loop.run_until_complete(task)
        ended.set()

    def wait() -> None:
        while not ended.wait(_WAKE_SECONDS):
            pass

    threading.Thread(target=drive, name="rowmill-infer", daemon=True).start()
    try:
        wait()
    except BaseException:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        wait()
        raise
    try:
        return task.result()
    except BaseException as error:
        raise first_cause(error) from None


def first_cause(error: BaseException) -> BaseException:
    """What a task group failed of: the other tasks only saw the same."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
