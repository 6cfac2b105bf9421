"""The event loop that inference runs on."""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import FrameType
from typing import Any

import uvloop

from rowmill.infer.runner import first_cause

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_signal(work: Coroutine[Any, Any, None]) -> None:
    """On Ctrl-C or SIGTERM, cancels the work, lets it clean up, and only then hands the signal to its usual handler.

    That handler raises at an arbitrary line, where it could drop answers that have arrived. A second signal does not
    wait. The loop has a thread of its own when this one already runs a loop, as in a notebook.
    """
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, ThreadPoolExecutor(1) as thread:
        loop, received = runner.get_loop(), []
        task = loop.create_task(work, context=copy_context())
        on_main_thread = threading.current_thread() is threading.main_thread()
        usual = {number: signal.getsignal(number) for number in _SIGNALS if on_main_thread}
        usual = {number: handler for number, handler in usual.items() if handler not in (None, signal.SIG_IGN)}

        def restore() -> None:
            for number, handler in usual.items():
                signal.signal(number, handler)

        def cancel(number: int, frame: FrameType | None) -> None:
            received.append(number)
            restore()
            loop.call_soon_threadsafe(task.cancel)

        for number in usual:
            signal.signal(number, cancel)
        try:
            if _has_loop():
                thread.submit(_finish, runner, task).result()
            else:
                loop.run_until_complete(task)
        except BaseException as error:
            if not received:
                raise first_cause(error) from None
        finally:
            restore()
    for number in received:
        signal.raise_signal(number)


def _finish(runner: asyncio.Runner, task: asyncio.Task[None]) -> None:
    with runner:
        runner.get_loop().run_until_complete(task)


def _has_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
