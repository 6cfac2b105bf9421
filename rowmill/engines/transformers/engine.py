"""Requests are tokenised in one thread, batched by length, and run in another."""

import asyncio
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import orjson

from rowmill.engines.base import Engine
from rowmill.engines.batcher import Batcher
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import Early, Row, Runner
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.engines.transformers.worker import Worker
from rowmill.errors import BadJob, EngineDown, RowError, RowmillError, require
from rowmill.job import Job
from rowmill.types import Answer, Model, Request

log = logging.getLogger(__name__)

_BATCHES_IN_FLIGHT = 8


class TransformersEngine(Engine):
    modes = ("generate", "classify", "embed")
    loads_weights = True
    harmless_options = frozenset({"batch_size", "device", "device_map", "threads"})

    def __init__(self, job: Job, model: Model) -> None:
        super().__init__(job, model)
        self._options = Options.of(job)

    async def __aenter__(self) -> Self:
        self._stopping = threading.Event()
        self._compute = Worker("rowmill-model")
        try:
            self._runner = await self._compute.call(lambda: load_runner(self.job, self.model, self._stopping))
        except BaseException:
            self._stopping.set()
            self._compute.stop(0)
            raise
        size = self._options.batch_size
        self._limits = BatchLimits(size) if size else self._runner.limits()
        # Enough rows to find others of the same length among them.
        self.concurrency = min(_BATCHES_IN_FLIGHT * self._limits.rows, max(4096, 2 * self._limits.rows))
        self._results: dict[Row, asyncio.Future[Answer]] = {}
        self._tokenise = Worker("rowmill-tokenizer")
        self._requests = Batcher(self._prepare, size=self.concurrency, wait=0.005)
        self._rows = Batcher(self._run, size=self.concurrency, wait=0.01, choose=self._choose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        from rowmill.engines.transformers.devices import release

        self._stopping.set()
        try:
            await asyncio.gather(self._requests.close(), self._rows.close())
        finally:
            self._tokenise.stop(1)
            self._compute.stop(4)
            device = self._runner.checkpoint.device
            del self._runner
            with suppress(RuntimeError):
                release(device)

    async def infer(self, request: Request) -> Answer:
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

    def _choose(self, rows: list[Row]) -> list[int]:
        return self._limits.choose([row.length for row in rows])

    async def _prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        try:
            return await self._tokenise.call(lambda: self._runner.prepare(requests))
        except (RowError, EngineDown):
            raise
        except Exception as error:
            raise RowError("bad prompt", f"{_cause(error)}") from error

    async def _run(self, rows: list[Row]) -> Sequence[Answer | RowError]:
        loop = asyncio.get_running_loop()

        def early(row: Row, answer: Answer) -> None:
            loop.call_soon_threadsafe(self._settle, row, answer)

        try:
            return await self._compute.call(lambda: run_batch(self._runner, rows, early))
        except OutOfMemory:
            if len(rows) > 1:
                self._limits.halve(len(rows), max(row.length for row in rows))
                log.warning("A batch of %d rows ran out of memory. Going on with half as many.", len(rows))
            raise

    def _settle(self, row: Row, answer: Answer) -> None:
        if (result := self._results.get(row)) and not result.done():
            result.set_result(answer)


class OutOfMemory(RowError):
    """A RowError, so that the batcher tries each half, and fails only a row that does not fit alone."""


def load_runner(job: Job, model: Model, stopping: threading.Event) -> Runner:
    """Blocks. Raises BadJob or EngineDown."""
    options = Options.of(job)
    require("The transformers engine", "transformers", "torch", "transformers")
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch's threads spin for milliseconds between operations, which is ruinous while others need the cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        if job.mode != "generate":
            from rowmill.engines.transformers.encoders import Classifier, Embedder

            return (Classifier if job.mode == "classify" else Embedder)(job, model, options, stopping)
        from rowmill.engines.transformers.generation import Generator

        return Generator(job, model, options, stopping)
    except RowmillError:
        raise
    except Exception as error:
        log.debug("Loading %s failed.", model.name, exc_info=True)
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            remedy = "If you trust its authors, set engine_options.trust_remote_code to true"
            raise BadJob(f"{model.name} brings code of its own. {remedy}.") from error
        if str(error).startswith("Unrecognized configuration class"):
            what = "take images" if job.image_column else job.mode
            raise BadJob(f"{model.name} is not a kind of model that can {what}. Choose another.") from error
        raise EngineDown(f"transformers cannot load {model.name}: {_cause(error)}") from error


def run_batch(runner: Runner, rows: list[Row], early: Early | None) -> Sequence[Answer | RowError]:
    """Blocks. With no `early` it only rehearses. Raises OutOfMemory, RowError or EngineDown."""
    import torch

    from rowmill.engines.transformers import devices

    device = runner.checkpoint.device
    try:
        with torch.inference_mode():
            if early:
                return runner.run(rows, early)
            runner.rehearse(rows)
            return []
    except (RowError, EngineDown):
        raise
    except Exception as error:
        if not devices.is_out_of_memory(error):
            log.debug("A batch of %d rows failed.", len(rows), exc_info=True)
            if devices.is_device_fault(error):
                raise EngineDown(f"{device} failed: {_cause(error)} Run again: stored answers are kept.") from None
            raise RowError("model error", f"{_cause(error)}") from None
    # Only out here has the traceback let go of the batch's tensors.
    devices.release(device)
    longest = max(row.length for row in rows)
    raise OutOfMemory("out of memory", f"a row of {longest} tokens does not fit on {device}. Shorten it.")


def _joined(samples: Sequence[Answer]) -> Answer:
    return Answer(
        orjson.dumps([text for sample in samples for text in orjson.loads(sample.payload)]),
        "length" if any(sample.finish_reason == "length" for sample in samples) else "stop",
        samples[0].prompt_tokens,
        sum(sample.completion_tokens or 0 for sample in samples),
    )


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
