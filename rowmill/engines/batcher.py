"""Merges single requests into batches, for the engines that want them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from rowmill.errors import EngineDown, RetryLater, RowError, Throttled, Unreachable

T = TypeVar("T")
R = TypeVar("R")


class _Waiter(NamedTuple, Generic[T, R]):
    item: T
    result: asyncio.Future[R]
    since: float


class Batcher(Generic[T, R]):
    """Calls `run` with up to `size` items, once that many wait or the oldest has waited for `wait` seconds.

    `run` returns a result or a RowError for each item, in order. If it raises RowError or RetryLater, one bad item may
    be the cause, so each half is run again until the error belongs to a single item. Any other error, Unreachable and
    Throttled included, goes to the whole batch. At most `lanes` calls are in flight.

    `choose`, given the waiting items from the oldest on, returns the positions of those to run next.
    """

    def __init__(
        self,
        run: Callable[[list[T]], Awaitable[Sequence[R | RowError]]],
        *,
        size: int,
        wait: float = 0.01,
        lanes: int = 1,
        choose: Callable[[list[T]], Sequence[int]] | None = None,
    ) -> None:
        self._run, self._size, self._wait, self._lanes, self._choose = run, size, wait, lanes, choose
        self._waiting: deque[_Waiter[T, R]] = deque()
        self._halves: list[list[_Waiter[T, R]]] = []
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def submit(self, item: T) -> asyncio.Future[R]:
        """The item's result. An item whose future is cancelled or settled by the caller is not run (again)."""
        if self._closed:
            raise EngineDown("The engine has stopped.")
        loop = asyncio.get_running_loop()
        result: asyncio.Future[R] = loop.create_future()
        self._waiting.append(_Waiter(item, result, loop.time()))
        self._dispatch()
        return result

    async def close(self) -> None:
        """Cancels the calls in flight. Whoever still waits gets EngineDown."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self._fail_waiting(EngineDown("The engine has stopped."))
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _dispatch(self) -> None:
        loop = asyncio.get_running_loop()
        while not self._closed and len(self._running) < self._lanes and (self._halves or self._waiting):
            if not self._halves and len(self._waiting) < self._size:
                remaining = self._waiting[0].since + self._wait - loop.time()
                if remaining > 0:
                    self._timer = self._timer or loop.call_later(remaining, self._wake)
                    return
            if batch := _unsettled(self._halves.pop() if self._halves else self._take()):
                self._start(batch)

    def _wake(self) -> None:
        self._timer = None
        self._dispatch()

    def _take(self) -> list[_Waiter[T, R]]:
        if self._choose is None:
            return [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
        waiting = _unsettled(self._waiting)
        chosen = dict.fromkeys(self._choose([waiter.item for waiter in waiting]) if waiting else ())
        self._waiting = deque(waiter for position, waiter in enumerate(waiting) if position not in chosen)
        return [waiting[position] for position in chosen]

    def _start(self, batch: list[_Waiter[T, R]]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if task.cancelled():
                _fail(batch, EngineDown("The engine has stopped."))
            self._dispatch()

        task = asyncio.create_task(self._attempt(batch))
        self._running.add(task)
        task.add_done_callback(finished)

    async def _attempt(self, batch: list[_Waiter[T, R]]) -> None:
        try:
            results = await self._run([waiter.item for waiter in batch])
            if len(results) != len(batch):
                raise RetryLater("bad reply", f"{len(results)} results for {len(batch)} rows")
        except (Throttled, EngineDown) as error:
            # Neither wants another request, and neither counts against a row.
            _fail(batch, error)
            self._fail_waiting(error)
        except Exception as error:
            if len(batch) > 1 and isinstance(error, RowError | RetryLater) and not isinstance(error, Unreachable):
                middle = len(batch) // 2
                self._halves += [batch[middle:], batch[:middle]]
            else:
                _fail(batch, error)
        else:
            for waiter, result in zip(batch, results, strict=True):
                with suppress(asyncio.InvalidStateError):
                    if isinstance(result, RowError):
                        waiter.result.set_exception(result)
                    else:
                        waiter.result.set_result(result)

    def _fail_waiting(self, error: Exception) -> None:
        for waiters in (self._waiting, *self._halves):
            _fail(waiters, error)
        self._waiting.clear()
        self._halves.clear()


def _unsettled(waiters: Sequence[_Waiter[T, R]]) -> list[_Waiter[T, R]]:
    return [waiter for waiter in waiters if not waiter.result.done()]


def _fail(waiters: Sequence[_Waiter[T, R]], error: Exception) -> None:
    for waiter in _unsettled(waiters):
        waiter.result.set_exception(error)
