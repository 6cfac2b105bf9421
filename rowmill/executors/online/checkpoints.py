"""Writes answers to the store as they arrive, and holds back new requests when it cannot keep up."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from rowmill.store import Answer, ModelCache
from rowmill.store.compaction import compact
from rowmill.store.failures import FailureLog
from rowmill.types import Failure, Request

LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 5.0
# A write starts this far into the interval, so that a healthy store has finished it before requests must wait.
_HEAD_START = 0.75
_MOST_BYTES = 32 << 20
_FILES_BEFORE_COMPACTION = 32


class Checkpoints:
    """While `behind` is false, no unstored answer is older than one interval, and fewer than `flush_every` wait."""

    def __init__(self, cache: ModelCache, failures: FailureLog, max_tokens: int, flush_every: int | None) -> None:
        self._cache = cache
        self._failures = failures
        self._max_tokens = max_tokens
        self._most = flush_every or 2**62
        self._interval = LOCAL_SECONDS if cache.folder.is_local else REMOTE_SECONDS
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._open = _Batch()
        self._writing: _Batch | None = None
        self._write: Future[None] | None = None
        self._due = asyncio.Event()
        self._files: dict[str, int] = {}
        self._compacted: dict[str, int] = {}
        self._compacting: threading.Thread | None = None
        self.behind = False

    def add(self, request: Request, answer: Answer) -> None:
        batch = self._open
        if not batch.timers:
            self._begin(batch)
        batch.answers.append((request, answer))
        batch.size += len(answer.payload) + len(request.body)
        unstored = len(batch.answers) + (len(self._writing.answers) if self._writing else 0)
        if unstored >= self._most or batch.size >= _MOST_BYTES:
            self._fall_behind(batch)

    def add_failure(self, request: Request, failure: Failure) -> None:
        if not self._open.timers:
            self._begin(self._open)
        self._open.failures.append((request.key, failure))

    async def flush(self) -> None:
        """Returns once all that was added before is stored."""
        if self._open.timers:
            self._due.set()
            await self._open.stored.wait()
        elif self._writing:
            await self._writing.stored.wait()

    async def catch_up(self) -> None:
        while self.behind:
            await (self._writing or self._open).stored.wait()

    async def keep_writing(self) -> None:
        """Runs until it is cancelled, or raises StorageError."""
        while True:
            await self._due.wait()
            self._due.clear()
            batch = self._writing = self._open
            self._open = _Batch()
            self._write = self._thread.submit(copy_context().run, self._store, batch)
            await asyncio.shield(asyncio.wrap_future(self._write))
            for timer in batch.timers:
                timer.cancel()
            self._writing, self.behind = None, self._open.late
            batch.stored.set()

    def close(self, *, tidy: bool) -> None:
        """Stores what is left. It blocks, because on a signal an `await` here would be cancelled too."""
        for timer in (*self._open.timers, *(self._writing.timers if self._writing else ())):
            timer.cancel()
        self._thread.shutdown()
        if self._write is not None:
            self._write.result()
        self._store(self._open)
        if tidy and self._compacting:
            self._compacting.join()

    def _begin(self, batch: "_Batch") -> None:
        batch.timers = [
            self._loop.call_later(self._interval * _HEAD_START, self._hurry, batch),
            self._loop.call_later(self._interval, self._fall_behind, batch),
        ]

    def _fall_behind(self, batch: "_Batch") -> None:
        batch.late = self.behind = True
        self._hurry(batch)

    def _hurry(self, batch: "_Batch") -> None:
        if batch is self._open:
            self._due.set()

    def _store(self, batch: "_Batch") -> None:
        if batch.answers:
            name, size = self._cache.add(batch.answers, self._max_tokens)
            self._files[name] = size
        if batch.failures:
            self._failures.add(batch.failures)
        if len(self._files) >= _FILES_BEFORE_COMPACTION and not (self._compacting and self._compacting.is_alive()):
            files, self._files = self._files, {}
            # Only this run's own files, so that runs and replicas do not all compact the same ones.
            self._compacting = threading.Thread(target=self._compact, args=(files,), daemon=True)
            self._compacting.start()

    def _compact(self, files: dict[str, int]) -> None:
        self._compacted = compact(self._cache, self._compacted | files)


class _Batch:
    def __init__(self) -> None:
        self.answers: list[tuple[Request, Answer]] = []
        self.failures: list[tuple[bytes, Failure]] = []
        self.size = 0
        self.late = False
        self.timers: list[asyncio.TimerHandle] = []
        self.stored = asyncio.Event()
