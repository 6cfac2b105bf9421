"""Requests are tokenised in one thread, batched by length, and run in another."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Self, cast

from rowmill.engines.base import Engine, modes_among
from rowmill.engines.batcher import Batcher
from rowmill.engines.recordings import Recordings
from rowmill.engines.transformers.modes import MODES
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import Row
from rowmill.engines.transformers.session import OutOfMemory, Session, describe
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.engines.worker import Worker
from rowmill.errors import EngineDown, RowError
from rowmill.job.settings import EngineSettings
from rowmill.types import Model, Reply, Request, Sample

log = logging.getLogger(__name__)

_BATCHES_IN_FLIGHT = 8
_STOP_SECONDS = 4


class TransformersEngine(Engine):
    modes = modes_among(MODES)
    packages = ("transformers", "torch")
    loads_weights = True
    harmless_options = frozenset({"batch_size", "device", "device_map", "threads"})

    def __init__(self, settings: EngineSettings, model: Model) -> None:
        super().__init__(settings, model)
        self._options = Options.of(settings)

    async def __aenter__(self) -> Self:
        self._session = Session(self.settings, self.model)
        self._model_thread = Worker("rowmill-model")
        try:
            await self._model_thread.call(self._session.open)
            size = self._options.batch_size
            self._limits = BatchLimits(size) if size else self._session.runner.limits()
        except BaseException:
            self._close_session(wait=0)
            raise
        self.was_warm = self._session.was_warm
        # Enough rows to find others of the same length among them.
        self.concurrency = min(_BATCHES_IN_FLIGHT * self._limits.rows, max(4096, 2 * self._limits.rows))
        self._recordings = Recordings(self.settings.images, segments_at_once=2 * self._limits.rows)
        self._results: dict[Row, asyncio.Future[Reply]] = {}
        self._tokenizer_thread = Worker("rowmill-tokenizer")
        self._requests = Batcher(self._prepare, size=self.concurrency, wait=0.005)
        self._rows = Batcher(self._run, size=self.concurrency, wait=0.01, choose=self._choose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._session.interrupt()
        try:
            await asyncio.gather(self._requests.close(), self._rows.close())
        finally:
            try:
                if not self._tokenizer_thread.stop(1):
                    self._session.discard()
            finally:
                self._close_session(wait=_STOP_SECONDS)

    async def infer(self, request: Request) -> Reply:
        if self.settings.requests.has_audio:
            return await self._recordings.transcribe(request, self._ask)
        return await self._ask(request)

    async def _ask(self, request: Request) -> Reply:
        rows = await self._requests.submit(request)
        results = {row: self._rows.submit(row) for row in rows}
        self._results |= results
        try:
            if len(rows) == 1:
                return await results[rows[0]]
            return _joined(await asyncio.gather(*results.values()))
        finally:
            for row in rows:
                self._results.pop(row).cancel()

    def _close_session(self, wait: float) -> None:
        """The model's thread closes it after the call in hand, so that no later run shares the model with that call."""
        self._model_thread.submit(self._session.close)
        if not self._model_thread.stop(wait):
            self._session.discard()

    def _choose(self, rows: list[Row]) -> list[int]:
        return self._limits.choose([row.length for row in rows])

    async def _prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        try:
            return await self._tokenizer_thread.call(lambda: self._session.runner.prepare(requests))
        except (RowError, EngineDown):
            raise
        except Exception as error:
            raise RowError("bad prompt", describe(error)) from error

    async def _run(self, rows: list[Row]) -> Sequence[Reply | RowError]:
        loop = asyncio.get_running_loop()

        def on_reply(row: Row, reply: Reply) -> None:
            loop.call_soon_threadsafe(self._settle, row, reply)

        try:
            return await self._model_thread.call(lambda: self._session.run_batch(rows, on_reply))
        except OutOfMemory:
            if len(rows) > 1:
                self._limits.halve(len(rows), max(row.length for row in rows))
                log.warning("A batch of %d rows ran out of memory. Going on with half as many.", len(rows))
            raise

    def _settle(self, row: Row, reply: Reply) -> None:
        if (result := self._results.get(row)) and not result.done():
            result.set_result(reply)


def _joined(replies: Sequence[Reply]) -> Reply:
    """The `n` samples of one request, which were generated as a row each."""
    samples = [sample for reply in replies for sample in cast(list[Sample], reply.output)]
    return Reply(samples, replies[0].prompt_tokens, sum(reply.completion_tokens or 0 for reply in replies))
