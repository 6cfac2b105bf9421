"""vLLM as a supervised child: a crash costs a restart, not the run."""

import asyncio
import logging
import time
from functools import partial
from typing import Any, Self

from rowmill._util.secrets import reveal
from rowmill.engines.base import Engine, modes_among
from rowmill.engines.codec import GroupCodec, Target
from rowmill.engines.hosted import load_images
from rowmill.engines.model_files import separate_tokenizer
from rowmill.engines.openai.codecs import CODECS
from rowmill.engines.recordings import Recordings
from rowmill.engines.tokens import TokenCounter
from rowmill.engines.vllm import backends, sizing
from rowmill.engines.vllm.grouping import Grouper
from rowmill.engines.vllm.launch import pinned_options
from rowmill.engines.vllm.quarantine import ALONE, Quarantine
from rowmill.engines.vllm.server import VllmServer, find_vllm
from rowmill.engines.vllm.serving import SERVING, refuse_unfit_options
from rowmill.engines.warm import Lease
from rowmill.errors import BadJob, EngineDown, RetryLater, RowError
from rowmill.job.settings import EngineSettings
from rowmill.store.store import digest_of
from rowmill.types import TOO_LONG, Model, Reply, Request

log = logging.getLogger(__name__)

_OWN_OPTIONS = ("max_restarts", "extra_body")
_SET_BY_ROWMILL = {
    "model": "Use the job's model.",
    "revision": "Use the job's revision.",
    **dict.fromkeys(("host", "port", "uds", "api_key"), "To use a server of your own, give its url."),
}
# vLLM's own default for its largest GPUs.
_MAX_NUM_SEQS = 1024


class VllmEngine(Engine):
    modes = modes_among(SERVING)
    packages = ("vllm",)
    loads_weights = True
    # These move work around. Like the make-up of a batch they can change rounding, but not what is computed.
    harmless_options = frozenset(
        """
        api_server_count async_scheduling block_size cpu_offload_gb data_parallel_size disable_log_stats download_dir
        distributed_executor_backend enable_chunked_prefill enable_expert_parallel enable_prefix_caching
        enable_prompt_tokens_details enforce_eager gpu_memory_utilization hf_token kv_cache_memory_bytes max_restarts
        max_num_batched_tokens max_num_seqs num_gpu_blocks_override pipeline_parallel_size tensor_parallel_size
        """.split()  # noqa: SIM905
    )

    def __init__(self, settings: EngineSettings, model: Model) -> None:
        super().__init__(settings, model)
        options = settings.given_options
        if reserved := options.keys() & _SET_BY_ROWMILL.keys():
            name = min(reserved)
            raise BadJob(f"engine_options.{name}: Rowmill sets this itself. {_SET_BY_ROWMILL[name]}")
        refuse_unfit_options(settings)
        self._max_restarts = _whole_number(options, "max_restarts", 10)
        replicas = _whole_number(options, "data_parallel_size", 1)
        # Twice what it runs at once, so that its own queue refills a batch without a round trip.
        self.concurrency = 2 * _whole_number(options, "max_num_seqs", _MAX_NUM_SEQS) * replicas
        self._target = Target(None if self.rows_name_the_model(settings) else _adapter(options), (), settings.options)
        if codec := CODECS.get(settings.requests.kind):
            codec(settings.requests, self._target)  # Refuses now what it would refuse when the engine starts.
        lora: dict[str, Any] = {"enable_lora": True} if options.get("lora_modules") else {}
        self._options = lora | {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
        self._options |= pinned_options(model, separate_tokenizer(settings, model))
        extra = options.get("extra_body") or {}
        self._max_tokens = (
            extra.get("max_completion_tokens") or extra.get("max_tokens") or settings.requests.sampling.token_limit
        )

        self._server: VllmServer | None = None
        self._grouper: Grouper | None = None
        self._restarts = 0
        self._answered_since_bad_row = False
        self._in_flight = 0
        self._last_sign_of_life = 0.0
        self._down: EngineDown | None = None
        self._changing = asyncio.Lock()
        self._quarantine = Quarantine()
        self._recordings = Recordings(settings.images, segments_at_once=32)

    @classmethod
    def rows_name_the_model(cls, settings: EngineSettings) -> bool:
        codec = CODECS.get(settings.requests.kind)
        return codec is not None and codec.rows_choose_target

    async def __aenter__(self) -> Self:
        serving = await asyncio.to_thread(SERVING[self.settings.requests.kind], self.settings, self.model, self._target)
        schema = None if backends.OPTION in self._options else self.settings.requests.output_schema
        has_tools = bool(self.settings.requests.tools)
        choices = [] if schema is None else await asyncio.to_thread(backends.backends_for, schema, has_tools)
        self._codec, self._options = serving.codec, serving.options | reveal(self._options)
        if choices:
            self._options[backends.OPTION] = choices[0]
        self._options |= sizing.fitted_context(self.settings)
        key = digest_of([find_vllm(), self.model.name, self.model.identity, self._options])
        self._batch_size = await asyncio.to_thread(sizing.offline_batch_size, self._options)
        self._counter = await asyncio.to_thread(self._counter_for_groups)
        self._lease = Lease(key, VllmServer.stop, keep_warm=self.settings.keep_warm, held_for=self.settings.held_for)
        try:
            await self._start(self._lease.take())
            if schema is not None:
                await self._find_backend(schema, choices)
        except BaseException:
            await self._let_go()
            raise
        self._watcher = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._watcher.cancel()
        await self._let_go()

    async def _let_go(self) -> None:
        if server := self._server:
            try:
                if self._grouper:
                    await self._grouper.close()
                await server.disconnect()
            finally:
                self._lease.give_back(server)

    async def infer(self, request: Request) -> Reply:
        if self.settings.requests.has_audio:
            return await self._recordings.transcribe(request, self._ask_through_crashes)
        return await self._ask_through_crashes(request)

    async def _ask_through_crashes(self, request: Request) -> Reply:
        crashes = 0
        while True:
            async with self._quarantine.admit(crashes):
                server = await self._current()
                try:
                    return await self._ask(server, request, alone=crashes > 0)
                except RetryLater:
                    if await server.is_healthy(patience=self.settings.server.request_timeout):
                        raise
                if crashes >= ALONE:
                    cause = " ".join(server.cause().split())
                    self._refund_restarts()
                    await self._restart(server)
                    raise RowError("engine crash", f"vLLM dies on this row, also when it runs alone. {cause}")
            crashes += 1
            await self._restart(server)

    async def _ask(self, server: VllmServer, request: Request, *, alone: bool) -> Reply:
        if self._grouper and not alone:
            return await self._grouper.ask(request)
        if request.attachments:
            request = await load_images(request, self.settings.images)
        reply = await self._codec.ask(request, partial(self._send, server))
        _refuse_shortened(reply, self._max_tokens, server.context)
        return reply

    async def _send(self, server: VllmServer, path: str, body: bytes) -> bytes:
        if not self._in_flight:
            self._last_sign_of_life = time.monotonic()
        self._in_flight += 1
        try:
            answered = await server.client.send(path, body)
        finally:
            self._in_flight -= 1
        self._last_sign_of_life = time.monotonic()
        self._answered_since_bad_row = True
        return answered

    async def _find_backend(self, schema: dict[str, Any], choices: list[dict[str, Any]]) -> None:
        """Starts vLLM again with the next backend until one takes the schema, with this model's tokenizer."""
        untried = choices[choices.index(self._options[backends.OPTION]) + 1 :]
        while refusal := await self._refusal_of(schema):
            if not untried:
                raise BadJob(
                    f"output_schema: none of vLLM's backends can enforce it. Simplify it. vLLM says: {refusal}"
                )
            refused, backend = self._options[backends.OPTION], untried.pop(0)
            log.warning(
                "vLLM's %s backend refuses output_schema, so it starts again with %s. It says: %s",
                *(refused["backend"], backend["backend"], refusal),
            )
            server, self._server = await self._current(), None
            await server.close()
            self._options = self._options | {backends.OPTION: backend}
            await self._start()

    async def _refusal_of(self, schema: dict[str, Any]) -> str | None:
        server = await self._current()
        try:
            async with asyncio.timeout(self.settings.server.request_timeout):
                await server.client.send("/v1/completions", backends.trial_body(schema))
        except RowError as error:
            return error.failure.detail
        except (RetryLater, TimeoutError):  # The rows will meet this fault too, and there it has its remedy.
            pass
        return None

    async def _current(self) -> VllmServer:
        async with self._changing:
            if self._down or self._server is None:
                raise self._down or EngineDown("vLLM was stopped.")
            return self._server

    async def _start(self, warm: VllmServer | None = None) -> None:
        if warm and await self._adopt(warm):
            return
        log.info("Loading the model.")
        try:
            server = await self._launch()
        except EngineDown as error:
            if not (self._batch_size and sizing.may_blame_batch_size(str(error))):
                raise
            log.warning("vLLM did not start with Rowmill's larger batches, so it starts again with its own.")
            self._batch_size = {}
            server = await self._launch()
        self._serve_with(server)

    async def _launch(self) -> VllmServer:
        server = VllmServer(self.model, self._options, self._batch_size)
        try:
            await server.connect(self._codec.classify_error)
            await server.wait_until_ready()
        except BaseException:
            await server.close()
            raise
        return server

    def _serve_with(self, server: VllmServer) -> None:
        self._server = server
        if self._counter and isinstance(self._codec, GroupCodec):
            cut_at = server.context if self.settings.requests.truncate else None
            send = partial(self._send, server)
            self._grouper = Grouper(self._codec, send, self._counter, cut_at, self.concurrency)

    def _counter_for_groups(self) -> TokenCounter | None:
        """None where each row must have a request of its own."""
        can_group = isinstance(self._codec, GroupCodec) and not self.settings.requests.has_images
        return TokenCounter.find(self.settings, self.model) if can_group else None

    async def _adopt(self, warm: VllmServer) -> bool:
        """Goes on with the vLLM of an earlier run, unless it has died since."""
        try:
            await warm.connect(self._codec.classify_error)
            if await warm.is_healthy():
                self._options, self.was_warm = warm.options, True
                self._serve_with(warm)
        finally:
            if self._server is None:
                await warm.close()
        return self._server is not None

    async def _restart(self, dead: VllmServer) -> None:
        async with self._changing:
            if dead is not self._server:
                return
            self._server, cause = None, dead.cause()
            await dead.close()
            self._restarts += 1
            try:
                if self._restarts > self._max_restarts:
                    raise EngineDown(
                        f"vLLM died {self._restarts} times. {cause}\n"
                        "Fix the cause, or raise engine_options.max_restarts, and run again: stored answers are kept."
                    )
                log.warning("vLLM died; restart %d of at most %d. %s", self._restarts, self._max_restarts, cause)
                await self._start()
            except EngineDown as error:
                self._down = error
                raise

    def _refund_restarts(self) -> None:
        """The restarts that found a bad row are given back, unless the engine dies on everything."""
        if self._answered_since_bad_row:
            self._restarts = max(0, self._restarts - ALONE - 1)
        self._answered_since_bad_row = False

    async def _watch(self) -> None:
        """A request may wait long in vLLM's queue, so request_timeout bounds the engine's silence instead."""
        timeout = self.settings.server.request_timeout
        tokens, counted_at = None, 0.0
        while True:
            await asyncio.sleep(0.5)
            if not (server := self._server):
                continue
            server.relay_log()
            if self._in_flight and time.monotonic() - max(self._last_sign_of_life, counted_at) > timeout / 4:
                # One answer can take longer than the time-out, so the tokens that it is made of count too.
                counted, counted_at = await server.tokens_processed(timeout), time.monotonic()
                if counted not in (None, tokens):
                    tokens, self._last_sign_of_life = counted, counted_at
                if self._in_flight and counted_at - self._last_sign_of_life > timeout:
                    blind = " To let a long answer show its progress, remove engine_options.disable_log_stats."
                    remedy = blind if self._options.get("disable_log_stats") else ""
                    log.warning("vLLM made no progress within request_timeout (%g s).%s", timeout, remedy)
                    await server.close()


def _refuse_shortened(reply: Reply, max_tokens: int, context: int | None) -> None:
    """vLLM silently lowers max_tokens to what the context has left. That matters only if an answer gets there."""
    if not isinstance(reply.output, list) or context is None or reply.prompt_tokens is None:
        return
    room = context - reply.prompt_tokens
    if room < max_tokens and any(sample.finish_reason == "length" for sample in reply.output):
        raise RowError(
            TOO_LONG,
            f"the prompt takes {reply.prompt_tokens} of the context's {context} tokens, so the answer was cut off at "
            f"{room} and not at max_tokens ({max_tokens}). Shorten the prompt, or raise engine_options.max_model_len.",
        )


def _whole_number(options: dict[str, Any], name: str, default: int) -> int:
    value = options.get(name, default)
    if not str(value).isdigit():
        raise BadJob(f"engine_options.{name}: {value!r} is not a whole number. Give one, such as {default}.")
    return int(value)


def _adapter(options: dict[str, Any]) -> str | None:
    """The name to ask for: unless a request names the adapter, the base model answers it."""
    modules = options.get("lora_modules") or []
    modules = modules if isinstance(modules, list) else [modules]
    if not modules:
        return None
    if len(modules) > 1:
        raise BadJob("engine_options.lora_modules: a job asks one adapter. Keep one, or name them per row in mode raw.")
    return modules[0].get("name") if isinstance(modules[0], dict) else modules[0].partition("=")[0]
