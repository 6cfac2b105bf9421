"""One engine and one window of requests in flight, shared by all of a run's chunks."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from rowmill._util.event_loop import first_cause
from rowmill._util.humanize import duration
from rowmill.engines import Engine, create_engine, engine_class, warm
from rowmill.errors import EngineDown
from rowmill.executors.base import Assignment, Executor
from rowmill.executors.online.checkpoints import Checkpoints
from rowmill.executors.online.concurrency import ConcurrencyLimiter
from rowmill.executors.online.control import Control
from rowmill.executors.online.health import Health
from rowmill.executors.online.rates import RateLimiter
from rowmill.executors.online.refusals import Refusals
from rowmill.executors.online.sender import RetryingSender
from rowmill.executors.payload_log import PayloadLog
from rowmill.executors.progress import Progress
from rowmill.modes import mode_class
from rowmill.plan import Chunk, Plan
from rowmill.store.servers import record_adaptation
from rowmill.types import Failure, Request

log = logging.getLogger(__name__)


class OnlineExecutor(Executor):
    """The engine starts on first need."""

    def __init__(self, assignment: Assignment, plan: Plan, on_progress: Callable[[Progress], None]) -> None:
        super().__init__(assignment, plan, on_progress)
        self._sender: RetryingSender | None = None
        self._starting = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        self._canary: asyncio.Task[None] | None = None
        self._handed_over: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._stopped = asyncio.Event()
        self._error: BaseException | None = None
        self._payload_log: PayloadLog | None = None

    async def __aenter__(self) -> Self:
        assignment, settings = self._assignment, self._assignment.settings
        self._checkpoints = Checkpoints(
            assignment.cache, assignment.failures, self._plan.wanted.max_tokens, settings.flush_every
        )
        if assignment.payload_log:
            self._payload_log = PayloadLog(
                assignment.payload_log, settings.payload_log, assignment.engine.requests, assignment.step
            )
        self._spawn(self._checkpoints.keep_writing())
        self._spawn(self.progress.report(self._on_progress))
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is None and self._canary:
                await self._unless_stopped(self._canary)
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

    async def send_canary(self, chunk: Chunk) -> None:
        """A server, which may bill for each request, gets no others until the first answer.

        An engine of Rowmill's own would only stand idle meanwhile, so for that this returns once the chunk is sent.
        """
        answered = asyncio.Event()
        errors: list[Failure] = []

        def note(error: Failure | None) -> None:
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

        self._canary = self._spawn(self._ask_all(chunk, note))
        is_own = engine_class(self._assignment.model.engine).loads_weights
        await self._unless_stopped(self.handed_over(chunk) if is_own else answered.wait())

    async def finish_canary(self) -> None:
        """Returns once each of its requests has a stored answer or a recorded failure."""
        if self._canary:
            await self._unless_stopped(asyncio.shield(self._canary))

    async def ask(self, chunk: Chunk) -> None:
        if chunk.to_ask:
            await self._unless_stopped(self._spawn(self._ask_all(chunk)))

    async def handed_over(self, chunk: Chunk) -> None:
        """Returns when the chunk's last request is in flight."""
        await self._handed_over[chunk.name].wait()

    async def _ask_all(self, chunk: Chunk, note: Callable[[Failure | None], None] | None = None) -> None:
        sender = await self.start()
        queue = _Queue(chunk.requests(), self._handed_over[chunk.name])

        async def lane(request: Request) -> None:
            """Asks one request after another while there is room, which is cheaper than a task for each."""
            while True:
                error = await sender.send(request, in_canary=note is not None)
                if note:
                    note(error)
                if queue.next is None or not sender.try_admit():
                    return
                request = queue.take()

        async with asyncio.TaskGroup() as lanes:
            while queue.next is not None:
                if sender.try_admit():
                    lanes.create_task(lane(queue.take()))
                else:
                    await sender.limiter.changed()
        await self._checkpoints.flush()

    async def start(self) -> RetryingSender:
        """Starts the engine unless it runs. Asking does so by itself."""
        async with self._starting:
            if self._sender is None:
                engine = create_engine(self._assignment.engine, self._assignment.model)
                engine.on_adapted = partial(record_adaptation, self._assignment.cache)
                if engine.loads_weights:
                    await self._stack.enter_async_context(warm.turn(keep_warm=engine.settings.keep_warm))
                began = time.monotonic()
                await self._stack.enter_async_context(engine)
                self.progress.started = time.monotonic()
                self.progress.engine_start_seconds = self.progress.started - began
                self.progress.engine_was_warm = engine.was_warm
                if engine.loads_weights and not engine.was_warm:
                    log.info("The model is ready after %s.", duration(self.progress.engine_start_seconds))
                self._sender = self._create_sender(engine)
            return self._sender

    def _create_sender(self, engine: Engine) -> RetryingSender:
        settings, plan = self._assignment.settings, self._plan
        server, requests = engine.settings.server, engine.settings.requests
        health_check = Request(b"", plan.health_check) if plan.health_check else None
        answered = next(plan.answered.requests()) if plan.answered else None
        most_output_tokens = mode_class(requests.kind).tokens_per_sample(requests) * requests.sampling.n
        limiter = ConcurrencyLimiter(settings.concurrency or engine.concurrency)
        rates = RateLimiter(settings, most_output_tokens)
        infer = self._assignment.create_meter().guard(engine.infer)
        control = Control(engine, infer, rates, health_check, answered)
        health = Health(control, server.outage_timeout)
        return RetryingSender(
            engine,
            infer=infer,
            limiter=limiter,
            rates=rates,
            max_attempts=server.max_attempts,
            health=health,
            control=control,
            refusals=Refusals(health, control, limiter, canary_passed=plan.canary is not None),
            checkpoints=self._checkpoints,
            progress=self.progress,
            payload_log=self._payload_log,
        )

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
