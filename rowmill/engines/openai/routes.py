"""Where a raw request goes: the paths that a dataset may name, and how they join a job's URL."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rowmill.errors import BadJob

V1 = "/v1"
CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES, SCORE, RERANK = "/v1/responses", "/v1/score", "/v1/rerank"
_UNDER_V1 = (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, "/v1/messages", "/v1/moderations")
_OTHERS = (SCORE, RERANK, "/score", "/rerank", "/v2/rerank", "/v2/embed", "/classify", "/pooling", "/tokenize")

ALLOWED = (*_UNDER_V1, *_OTHERS)
"""Servers also have paths that load adapters, replace weights or stop the engine, so a dataset gets only these."""
# Azure's batch files leave out the /v1.
SPELLINGS = {route.removeprefix(V1): route for route in _UNDER_V1} | {route: route for route in ALLOWED}


class Address(NamedTuple):
    """A URL in three parts. `http://host/v1/completions` is `http://host`, `/v1` and the route `/v1/completions`."""

    base: str
    """With the URL's query."""
    v1: str
    """What stands between the base and `/completions`."""
    route: str | None
    """The route that the URL ends in: V1 if it ends there, and None if it is some other path."""

    @classmethod
    def of(cls, url: str) -> "Address":
        address, mark, query = url.partition("?")
        path = "/" + address.split("/", 3)[3] if address.count("/") > 2 else ""
        route = next((route for route in _UNDER_V1 if path.endswith(route.removeprefix(V1))), None)
        rest = path.removesuffix(route.removeprefix(V1)) if route else path.rstrip("/")
        host = address.removesuffix(path)
        if rest.endswith(V1):
            return cls(host + rest.removesuffix(V1) + mark + query, V1, route or V1)
        # As in OpenAI's own client, a path that is there takes the place of /v1.
        return cls(host + rest + mark + query, "", route) if route else cls(url, "" if rest else V1, None)

    def path(self, route: str | None) -> str:
        """What to add to the base."""
        if route is None:
            return ""
        return self.v1 + route.removeprefix(V1) if route.startswith(V1) else route


def address_of(urls: Sequence[str]) -> Address:
    """What the job's URLs have in common. The managed vLLM is like a URL that ends in /v1."""
    first, *others = [Address.of(url) for url in urls] or [Address("", V1, V1)]
    if any((other.v1, other.route) != (first.v1, first.route) for other in others):
        raise BadJob("url: the servers share one load, but their URLs end in different paths. Give them the same.")
    return first


def route_for(body: dict[str, Any]) -> str | None:
    """The path that takes a body with these fields."""
    if "messages" in body:
        return CHAT
    if "prompt" in body:
        return COMPLETIONS
    if "input" in body:
        generates = not body.keys().isdisjoint(("instructions", "max_output_tokens", "temperature", "tools"))
        return RESPONSES if generates else EMBEDDINGS
    if "query" in body:
        return RERANK
    return SCORE if "text_1" in body or "queries" in body else None
