"""What a codec is: a request to a path and a body, a response to a reply or an error. The engine does the sending."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from rowmill.engines.statuses import HttpResponse, bad_reply, classify_status
from rowmill.job.settings import RequestSettings
from rowmill.types import Reply, Request

_ROUTES = ("/chat/completions", "/completions", "/embeddings")

Send = Callable[[str, bytes], Awaitable[bytes]]
"""Posts a body to a path, and gives the body of a 2xx response."""


class HttpRequest(NamedTuple):
    path: str
    """What is added to `Codec.base_url`."""
    body: bytes


@dataclass(frozen=True)
class Target:
    """Whom a codec speaks to."""

    model: str | None
    """The name to put in each body."""
    urls: tuple[str, ...] = field(default=(), repr=False)
    """Empty for the vLLM that Rowmill starts, which is addressed from its root."""
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """The engine's options, for `extra_body` and `max_tokens_field`."""


class Codec(ABC):
    """Constructing one raises BadJob for what it cannot honour."""

    rows_choose_target: ClassVar[bool] = False
    """Whether rows name their own model or path, so that a 404 is a row's fault."""

    def __init__(self, requests: RequestSettings, target: Target) -> None:
        self._v1 = "" if target.urls else "/v1"
        self.model_field = {"model": target.model} if target.model else {}
        self._common_fields: dict[str, Any] = self.model_field | (target.options.get("extra_body") or {})

    def base_url(self, url: str) -> str:
        """What paths are added to, for a job's `url`. People give a root, a /v1 or a full path."""
        address, mark, query = url.partition("?")
        address = address.rstrip("/")
        if route := next((route for route in _ROUTES if address.endswith(route)), None):
            address = address.removesuffix(route)
        elif address.count("/") == 2:
            address += "/v1"
        return f"{address}{mark}{query}"

    async def ask(self, request: Request, send: Send) -> Reply:
        """One exchange, unless the codec needs more. Raises RowError, RetryLater or EngineDown."""
        return self.decode(await send(*self.encode(request)))

    @abstractmethod
    def encode(self, request: Request) -> HttpRequest: ...

    def small_request(self, like: Request) -> Request | None:
        """See `Engine.small_request`."""
        return None

    def decode(self, body: bytes) -> Reply:
        """The body of a 2xx response. Raises RowError, RetryLater or EngineDown; nothing else."""
        try:
            return self._decode(body)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise bad_reply(body) from None

    def classify_error(self, response: HttpResponse) -> Exception:
        """Any other response, as RowError, RetryLater or EngineDown."""
        return classify_status(response, rows_choose_target=self.rows_choose_target)

    @abstractmethod
    def _decode(self, body: bytes) -> Reply:
        """May raise what Python raises on JSON of the wrong shape."""


def token_count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**62 else None
