"""What an endpoint is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from rowmill._util.secrets import redact
from rowmill.engines.http import HttpClient
from rowmill.errors import RetryLater
from rowmill.job import Job
from rowmill.types import Answer, Model, Request

_ROUTES = ("/chat/completions", "/completions", "/embeddings")


class Endpoint(ABC):
    """One mode over HTTP. Constructing one is cheap, and raises BadJob for what it cannot honour."""

    rows_choose_target: ClassVar[bool] = False
    """Whether rows name their own model or path, so that a 404 is a row's fault."""

    def __init__(self, job: Job, model: Model, served_name: str | None) -> None:
        self.job = job
        self.model = model
        self.managed = model.engine == "vllm"
        self.v1 = "/v1" if self.managed else ""
        """What stands between the client's URL and `/completions`: the managed vLLM's URL is its root."""
        self.common: dict[str, Any] = {"model": served_name} if served_name else {}
        """What every body has."""
        self.common |= job.engine_options.get("extra_body") or {}

    def base_url(self, url: str) -> str:
        """What the client's paths are added to, for a job's `url`. People give a root, a /v1 or a full path."""
        address, mark, query = url.partition("?")
        address = address.rstrip("/")
        if route := next((route for route in _ROUTES if address.endswith(route)), None):
            address = address.removesuffix(route)
        elif address.count("/") == 2:
            address += "/v1"
        return f"{address}{mark}{query}"

    def vllm_options(self) -> dict[str, Any]:
        """What the managed vLLM must be started with. The job's own engine options override these."""
        return {}

    @abstractmethod
    async def ask(self, client: HttpClient, request: Request) -> Answer:
        """Raises RowError, RetryLater or EngineDown; nothing else."""


def bad_reply(reply: bytes) -> RetryLater:
    """For a 200 that is not the right JSON."""
    return RetryLater("bad reply", f"{redact(reply.decode(errors='replace'))[:200]!r}")
