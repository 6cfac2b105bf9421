"""One engine and one window of requests in flight, shared by all of a run's chunks."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack
from typing import Any, Self

from rowmill._util.humanize import duration
from rowmill.engines import create_engine, engine_class
from rowmill.errors import EngineDown
from rowmill.executors.checkpoints import Checkpoints
from rowmill.executors.online.health import Health
from rowmill.executors.online.sender import RetryingSender
from rowmill.executors.payload_log import PayloadLog
from rowmill.executors.progress import Progress
from rowmill.pipeline.run import Run
from rowmill.plan import Chunk, Plan
from rowmill.types import Request

log = logging.getLogger(__name__)


class Runner:
    """The engine starts on first need. Leaving stores what has arrived and stops the engine, whatever the reason.

    An error that stops the run is raised by every call that is waiting then, and by every later one.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run = run
        self._plan = plan
        self.progress = Progress(plan.missing)
        self._asker: RetryingSender | None = None
        self._starting = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        self._probing: asyncio.Task[None] | None = None
        self._handed_over: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._stopped = asyncio.Event()
        self._error: BaseException | None = None

    async def __aenter__(self) -> Self:
        run = self._run
        self._checkpoints = Checkpoints(run.cache, run.failures, self._plan.max_tokens, run.job.flush_every)
        self._payload_log = PayloadLog(run) if run.job.payload_log != "off" else None
        self._spawn(self._checkpoints.keep_writing())
        self._spawn(self.progress.report())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is None and self._probing:
                await self._unless_stopped(self._probing)
        finally:
            tasks = list(self._tasks)
            for task in tasks:
                task.cancel()
            async with self._stack:
                try:
                    await asyncio.wait(tasks)
                finally:
                    self._checkpoints.close(tidy=kind is None)
                    if self._payload_log:
                        self._payload_log.close()

    async def probe(self, chunk: Chunk) -> None:
        """Sends the chunk ahead of the others. If all of it fails, the run stops with EngineDown.

        A server, which may bill for each request, gets no others until the first answer. An engine of Rowmill's own
        would only stand idle meanwhile, so for that this returns as soon as the chunk is in flight.
        """
        answered = asyncio.Event()
        errors: list[str] = []

        def note(error: str | None) -> None:
            if error is None:
                answered.set()
                return
            errors.append(error)
            if len(errors) == chunk.missing:
                which = f"All of the first {len(errors)} requests" if len(errors) > 1 else "The only request"
                raise EngineDown(
                    f"{which} failed, so the run stops. The first error was: {errors[0]}\n"
                    "Fix the job or the input. To go on regardless, set checks.max_failed_fraction to 1."
                )

        self._probing = self._spawn(self._ask_all(chunk, note))
        is_own = engine_class(self._run.model.engine).loads_weights
        await self._unless_stopped(self.handed_over(chunk) if is_own else answered.wait())

    async def ask(self, chunk: Chunk) -> None:
        """Returns once each of the chunk's requests has a stored answer or a recorded failure."""
        if chunk.missing > len(chunk.probed):
            await self._unless_stopped(self._spawn(self._ask_all(chunk)))

    async def handed_over(self, chunk: Chunk) -> None:
        """Returns when the chunk's last request is in flight, which is when the next chunk should start."""
        await self._handed_over[chunk.name].wait()

    async def _ask_all(self, chunk: Chunk, note: Callable[[str | None], None] | None = None) -> None:
        asker = await self.start()
        queue = _Queue(chunk.requests(self._run), self._handed_over[chunk.name])

        async def lane(request: Request) -> None:
            """Asks one request after another while there is room, which is cheaper than a task for each."""
            while True:
                error = await asker.ask(request)
                if note:
                    note(error)
                if queue.next is None or not asker.try_admit():
                    return
                request = queue.take()

        async with asyncio.TaskGroup() as lanes:
            while queue.next is not None:
                if asker.try_admit():
                    lanes.create_task(lane(queue.take()))
                else:
                    await asker.window.changed()
        await self._checkpoints.flush()

    async def start(self) -> RetryingSender:
        """Starts the engine unless it runs. Asking does so by itself."""
        async with self._starting:
            if self._asker is None:
                run, plan, began = self._run, self._plan, time.monotonic()
                engine = create_engine(run.job, run.model)
                if engine.loads_weights:
                    log.info("Loading the model.")
                await self._stack.enter_async_context(engine)
                self.progress.started = time.monotonic()
                self.progress.engine_start_seconds = self.progress.started - began
                if engine.loads_weights:
                    log.info("The model is ready after %s.", duration(self.progress.engine_start_seconds))
                witness = Request(b"", plan.witness) if plan.witness else None
                answered = next(plan.answered.requests(run)) if plan.answered else None
                health = Health(engine, run.job.outage_timeout, witness, answered)
                self._asker = RetryingSender(
                    run.job, engine, health, self._checkpoints, self.progress, self._payload_log
                )
            return self._asker

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._error = self._error or first_cause(error)
                self._stopped.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    async def _unless_stopped(self, work: Awaitable[Any]) -> None:
        waits = [asyncio.ensure_future(work), asyncio.ensure_future(self._stopped.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        if self._error:
            raise self._error


class _Queue:
    """Looks one request ahead, to know when the last one is taken."""

    def __init__(self, requests: Iterator[Request], emptied: asyncio.Event) -> None:
        self._requests = requests
        self._emptied = emptied
        self.next = next(requests, None)

    def take(self) -> Request:
        taken, self.next = self.next, next(self._requests, None)
        if self.next is None:
            self._emptied.set()
        if taken is None:
            raise LookupError("The queue is empty.")
        return taken


def first_cause(error: BaseException) -> BaseException:
    """What a task group failed of: the other tasks only saw the same."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
