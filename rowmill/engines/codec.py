"""What a codec is: a request to a path and a body, a response to a reply or an error. The engine does the sending."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import orjson

from rowmill.engines.statuses import WRONG_SHAPE, HttpResponse, bad_reply, classify_status
from rowmill.errors import RowError
from rowmill.job.settings import RequestSettings
from rowmill.types import Prompt, Reply, Request

_ROUTES = ("/chat/completions", "/completions", "/embeddings", "/messages", "/rerank", "/audio/transcriptions")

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
    adapted: frozenset[str] = frozenset()
    """Those of `Codec.adaptable` that the server has refused."""


class Codec(ABC):
    """Constructing one raises BadJob for what it cannot honour."""

    rows_choose_target: ClassVar[bool] = False
    """Whether rows name their own model or path, so that a 404 is a row's fault."""
    adaptable: frozenset[str] = frozenset()
    """The options that it sends unasked, and can do without or send otherwise."""
    schema_warning: str | None = None

    def __init__(self, requests: RequestSettings, target: Target) -> None:
        self._v1 = "" if target.urls else "/v1"
        self.model_field = {"model": target.model} if target.model else {}
        self._extra_body: dict[str, Any] = target.options.get("extra_body") or {}
        self.given = {name: f"engine_options.extra_body.{name}" for name in self._over({}) if name != "model"}
        """For each field of a body that the job asks for, where the job does."""

    def base_url(self, url: str) -> str:
        """What paths are added to, for a job's `url`."""
        return api_root(url)

    def _over(self, fields: dict[str, Any]) -> dict[str, Any]:
        """With the model and `extra_body`, which wins. A field that is null is left out."""
        whole = fields | self.model_field | self._extra_body
        return {name: value for name, value in whole.items() if value is not None}

    async def ask(self, request: Request, send: Send) -> Reply:
        """One exchange, unless the codec needs more. Raises RowError, RetryLater or EngineDown."""
        return self.decode(await send(*self.encode(request)))

    @abstractmethod
    def encode(self, request: Request) -> HttpRequest: ...

    def encode_for_batch(self, request: Request) -> HttpRequest:
        """A batch has one exchange for a row, whatever `ask` would take."""
        return self.encode(request)

    def decode_from_batch(self, body: bytes) -> Reply:
        return self.decode(body)

    def small_request(self, like: Request) -> Request | None:
        """See `Engine.small_request`."""
        return None

    def decode(self, body: bytes) -> Reply:
        """The body of a 2xx response. Raises RowError, RetryLater or EngineDown; nothing else."""
        try:
            return self._decode(body)
        except WRONG_SHAPE:
            raise bad_reply(body) from None

    def classify_error(self, response: HttpResponse) -> Exception:
        """Any other response, as RowError, RetryLater or EngineDown."""
        return classify_status(response, rows_choose_target=self.rows_choose_target)

    @abstractmethod
    def _decode(self, body: bytes) -> Reply:
        """May raise one of WRONG_SHAPE."""


class GroupCodec(Codec):
    """One that can also put several rows of text in one request to vLLM."""

    @abstractmethod
    def encode_group(self, prompts: list[Prompt]) -> HttpRequest: ...

    def decode_group(self, body: bytes, rows: int) -> tuple[list[Reply | RowError], int | None]:
        """A result for each row, without its tokens, and the tokens of all together. Raises RetryLater."""
        try:
            parsed = orjson.loads(body)
            results = sorted(parsed["data"], key=lambda result: result["index"])
            if [result["index"] for result in results] != list(range(rows)):
                raise ValueError("not one result for each row")
            total = token_count((parsed.get("usage") or {}).get("prompt_tokens"))
            return [self._reply_or_error(result) for result in results], total
        except WRONG_SHAPE:
            raise bad_reply(body) from None

    def _reply_or_error(self, result: dict[str, Any]) -> Reply | RowError:
        try:
            return self._decode_result(result)
        except RowError as error:
            return error

    @abstractmethod
    def _decode_result(self, result: dict[str, Any]) -> Reply:
        """One of a reply's `data`. May raise RowError, or one of WRONG_SHAPE."""


def api_root(url: str) -> str:
    """People give a host, a /v1 or a full path."""
    address, mark, query = url.partition("?")
    address = address.rstrip("/")
    if route := next((route for route in _ROUTES if address.endswith(route)), None):
        address = address.removesuffix(route)
    elif address.count("/") == 2:
        address += "/v1"
    return f"{address}{mark}{query}"


def token_count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**62 else None
