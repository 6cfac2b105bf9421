"""One life of `vllm serve`, on a Unix socket that only this user can reach."""

import asyncio
import logging
import math
import os
import re
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import orjson

from rowmill._util.child import Child, private_folder
from rowmill._util.humanize import duration
from rowmill._util.secrets import redact
from rowmill.engines.http import HttpClient
from rowmill.engines.statuses import HttpResponse
from rowmill.engines.vllm.download import Download
from rowmill.engines.vllm.launch import as_flags, environment
from rowmill.errors import BadJob, EngineDown, RequestError, missing_extra
from rowmill.types import Model

log = logging.getLogger(__name__)
engine_log = logging.getLogger("rowmill.vllm")

# Compiling a large model can be silent for long, but not for this long.
_SILENT_START_SECONDS = 3600
_HEALTH_SECONDS = 60
_TOKEN_COUNTER = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total(?:\{.*\})? (\S+)", re.MULTILINE)
_CAUSE = re.compile(r"\b[\w.]*(?:Error|Exception): \S.*|\berror: .+|Value error, .+")
_NO_CAUSE = re.compile(r"See root cause above|Engine core initialization failed|EngineDeadError|validation errors? for")


def find_vllm() -> str | None:
    if named := os.environ.get("ROWMILL_VLLM"):
        return named
    return shutil.which("vllm", path=os.path.dirname(sys.executable)) or shutil.which("vllm")


class VllmServer:
    def __init__(self, model: Model, options: dict[str, Any], defaults: dict[str, Any]) -> None:
        """`defaults` are options too, but a later run that finds this server warm need not share them."""
        named = find_vllm()
        if named is None:
            raise missing_extra("The vllm engine, unless ROWMILL_VLLM names a vllm command,", "vllm")
        executable = shutil.which(os.path.expanduser(named))
        if executable is None:
            raise BadJob(f"ROWMILL_VLLM is {named}, which is not a command. Set it to the path of `vllm`.")
        self.options = options
        self.context: int | None = None
        self._context_was_reduced = False
        self._download = Download(model, options.get("download_dir"))

        folder = private_folder()
        self._socket = str(folder / "vllm.sock")
        flags = as_flags({"uds": self._socket, "disable_uvicorn_access_log": True} | defaults | options)
        log.debug("Starting %s serve %s %s", executable, model.name, " ".join(flags))
        self._child = Child([executable, "serve", str(model.name), *flags], environment(executable, options), folder)
        self._log = self._child.log.open(errors="replace")
        self._last_lines: deque[str] = deque(maxlen=1000)

    async def connect(self, classify_error: Callable[[HttpResponse], Exception]) -> None:
        """Makes `client`, which belongs to the running event loop. The process does not, so it can outlast a run."""
        self._clients = AsyncExitStack()
        self.client = HttpClient(["http://localhost"], socket=self._socket, classify_error=classify_error)
        # Apart from the other, so that a question about its health does not queue behind thousands of requests.
        self._monitor = HttpClient(["http://localhost"], socket=self._socket)
        for client in (self.client, self._monitor):
            await self._clients.enter_async_context(client)
        self._checking = asyncio.Lock()
        self._checked_at, self._was_healthy = -math.inf, False

    async def disconnect(self) -> None:
        await self._clients.aclose()

    async def wait_until_ready(self) -> None:
        heard = time.monotonic()
        while not await self.is_healthy():
            running = self._child.running
            if self.relay_log() | self._download.has_advanced():
                heard = time.monotonic()
            if not running or time.monotonic() - heard > _SILENT_START_SECONDS:
                silence = f": it logged and downloaded nothing for {duration(_SILENT_START_SECONDS)}" if running else ""
                raise EngineDown(
                    f"vLLM did not start{silence}. {self.cause()}\n"
                    "Check model and engine_options. All of vLLM's log is in Rowmill's debug log."
                )
            await asyncio.sleep(0.2)
        self.context = await self._context_length()
        self.relay_log()
        if self._context_was_reduced:
            log.warning(
                "The model's whole context does not fit in vLLM's KV cache, so rows may take at most %s tokens. "
                "For more, raise engine_options.gpu_memory_utilization or tensor_parallel_size.",
                self.context,
            )

    async def is_healthy(self, patience: float = 0) -> bool:
        """Thousands of requests can fail at once, so one check answers all who asked before it began."""
        asked_at = time.monotonic()
        async with self._checking:
            if self._checked_at <= asked_at:
                began, seconds = time.monotonic(), max(patience, _HEALTH_SECONDS)
                self._was_healthy = await self._get("/health", seconds) is not None
                self._checked_at = began
            return self._was_healthy

    async def tokens_processed(self, seconds: float) -> float | None:
        """Its count of the tokens that it has read and written. None if it keeps none, or does not say in time."""
        counts = _TOKEN_COUNTER.findall(await self._get("/metrics", seconds) or b"")
        return sum(map(float, counts)) if counts else None

    async def _context_length(self) -> int | None:
        listed = await self._get("/v1/models", _SILENT_START_SECONDS)
        with suppress(ValueError, LookupError, TypeError):
            return int(orjson.loads(listed or b"")["data"][0]["max_model_len"])
        return None

    async def _get(self, path: str, seconds: float) -> bytes | None:
        if self._child.running:
            with suppress(RequestError, EngineDown, TimeoutError):
                return await asyncio.wait_for(self._monitor.send(path), seconds)
        return None

    def relay_log(self) -> bool:
        """Passes its new lines to Rowmill's debug log, and says whether there were any."""
        lines = [] if self._log.closed else self._log.readlines()
        for line in filter(None, (redact(line.rstrip()) for line in lines)):
            self._last_lines.append(line)
            self._context_was_reduced |= "Auto-fit max_model_len: reduced" in line
            engine_log.debug("%s", line)
        return bool(lines)

    def cause(self) -> str:
        """The lines of its log that say what went wrong."""
        self.relay_log()
        found = (_CAUSE.search(line) for line in self._last_lines if " WARNING " not in line)
        errors = list(dict.fromkeys(match[0] for match in found if match))
        causes = [error for error in errors if not _NO_CAUSE.search(error)]
        lines = causes[-4:] or errors[-1:] or list(self._last_lines)[-6:]
        return "From its log:\n" + "\n".join(f"  {line[:700]}" for line in lines)

    def stop(self) -> None:
        """Blocks for a few seconds at most."""
        self.relay_log()
        self._log.close()
        self._child.stop()

    async def close(self) -> None:
        self.stop()
        await self.disconnect()
