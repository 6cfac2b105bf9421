"""The actor: an ordinary executor and its engine, on a node of the cluster."""

import asyncio
import logging
import traceback
from collections import Counter, deque
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from typing import NamedTuple

from rowmill._util.event_loop import first_cause
from rowmill._util.secrets import redact
from rowmill.errors import RowmillError
from rowmill.executors.online.executor import OnlineExecutor
from rowmill.executors.ray.worker_context import WorkerContext
from rowmill.plan import Chunk

COUNTS = ("answered", "failed", "retries", "prompt_tokens", "completion_tokens")
_STATUS_SECONDS = 0.25
_MOST_LINES = 10_000


class ReplicaStatus(NamedTuple):
    counts: Counter[str]
    """Since the last status."""
    lines: list[tuple[str, int, str]]
    """Each one's logger, level and text."""


class Restarted(Exception):
    """The call was meant for an earlier life of this actor."""


def inspect_node(context: WorkerContext) -> Exception | None:
    """Why no replica could work on this node, if there is a reason."""
    try:
        context.adopt()
    except Exception as error:
        return _portable(error)
    return None


class Replica:
    """Its methods return errors instead of raising them, since Ray would wrap them, and log them with their causes.

    All are safe to call twice, and work that is done twice only stores equal keys twice.
    """

    def __init__(self) -> None:
        self._executor: OnlineExecutor | None = None
        self._stack = AsyncExitStack()
        self._calls: set[asyncio.Future[object]] = set()
        self._closed = True
        self._reported: Counter[str] = Counter()
        self._log_buffer = _LogBuffer()
        logger = logging.getLogger("rowmill")
        logger.handlers, logger.propagate = [self._log_buffer], False

    async def locate(self) -> tuple[str, str]:
        """Its node's id and address."""
        import ray

        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    async def join(self, context: WorkerContext) -> Exception | None:
        # The driver also calls again when it only lost touch, and has by then given the chunks to others.
        await self.stop(tidy=False)
        logging.getLogger("rowmill").setLevel(context.log_level)
        if refusal := await asyncio.to_thread(inspect_node, context):
            return refusal
        executor = OnlineExecutor(context.assignment(), context.plan, on_progress=lambda _: None)  # See `status`.
        self._executor = await self._stack.enter_async_context(executor)
        self._reported, self._turn, self._closed = Counter(), asyncio.Lock(), False
        return None

    async def start(self) -> Exception | None:
        return await self._call(self._start())

    async def canary(self, chunk: Chunk) -> Exception | None:
        return await self._call(self._canary(chunk))

    async def ask(self, chunk: Chunk) -> Exception | None:
        """Chunks take turns: one begins when the last request of the one before it is in flight."""
        return await self._call(self._ask(chunk))

    async def handed_over(self, chunk: Chunk) -> Exception | None:
        return await self._call(self._handed_over(chunk))

    async def status(self, wait: bool = True) -> ReplicaStatus:
        if wait:
            await asyncio.sleep(_STATUS_SECONDS)
        counts = Counter({name: getattr(self._executor.progress, name) for name in COUNTS} if self._executor else {})
        fresh, self._reported = counts - self._reported, counts
        return ReplicaStatus(fresh, [self._log_buffer.lines.popleft() for _ in range(len(self._log_buffer.lines))])

    async def stop(self, tidy: bool) -> Exception | None:
        """Stores what has arrived and stops the engine. `tidy` first waits for the rest of the canary."""
        try:
            if tidy:
                return await self._call(self._stack.aclose())
            self._closed, calls = True, list(self._calls)
            for call in calls:
                call.cancel()
            await self._stack.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)
            await asyncio.gather(*calls, return_exceptions=True)
        except Exception as error:
            return _portable(error)
        return None

    async def _start(self) -> None:
        await self._live.start()

    async def _canary(self, chunk: Chunk) -> None:
        await self._live.send_canary(chunk)

    async def _ask(self, chunk: Chunk) -> None:
        executor = self._live
        async with asyncio.TaskGroup() as group, self._turn:
            waits = [group.create_task(executor.ask(chunk)), group.create_task(executor.handed_over(chunk))]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            waits[1].cancel()

    async def _handed_over(self, chunk: Chunk) -> None:
        await self._live.handed_over(chunk)

    @property
    def _live(self) -> OnlineExecutor:
        if self._closed or self._executor is None:
            raise Restarted
        return self._executor

    async def _call(self, work: Awaitable[object]) -> Exception | None:
        call = asyncio.ensure_future(work)
        self._calls.add(call)
        await asyncio.wait([call])
        self._calls.discard(call)
        if call.cancelled():
            return Restarted()
        return _portable(error) if (error := call.exception()) else None


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[tuple[str, int, str]] = deque(maxlen=_MOST_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.name, record.levelno, redact(self.format(record))))


def _portable(error: BaseException) -> Exception:
    """The error without its secrets, and without any class that the driver may lack."""
    error = first_cause(error)
    if isinstance(error, RowmillError | Restarted):
        return type(error)(redact(str(error)))
    if isinstance(error, OSError):
        return OSError(redact(str(error)))
    return RuntimeError(f"A replica failed:\n{redact(''.join(traceback.format_exception(error)))}")
