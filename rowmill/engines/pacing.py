"""Holds requests back when a server's headers say that its rate limit has no room for them."""

import asyncio
import operator
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from rowmill.engines.multipart import Multipart
from rowmill.engines.statuses import HttpResponse
from rowmill.types import BYTES_PER_TOKEN

# Until the first reply, nothing is known of the limits.
_FIRST_REQUESTS, _FIRST_SECONDS = 8, 3.0
_SUCCESSES_WITHOUT_LIMITS = 8
# For a server that names no reset, and one whose reset is a day away though it refills all the while.
_USUAL_RESET, _LONGEST_RESET = 10.0, 60.0
_IMAGE, _IMAGE_BYTES = re.compile(rb"[A-Za-z0-9+/]{4000,}"), b" " * 4000
_DURATION = re.compile(r"([\d.]+)(ms|[hms]?)")
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}


class Use(NamedTuple):
    requests: float = 0
    prompt_tokens: float = 0
    output_tokens: float = 0
    """The most that there can be."""

    def plus(self, other: "Use") -> "Use":
        return Use(*map(operator.add, self, other))


# A limit's headers, with {} for limit, remaining or reset, and how much each part of a use counts toward it.
_LIMITS = {
    "x-ratelimit-{}-requests": Use(requests=1),
    "x-ratelimit-{}-tokens": Use(prompt_tokens=1, output_tokens=1),
    "x-ratelimit-{}": Use(requests=1),
    "anthropic-ratelimit-requests-{}": Use(requests=1),
    "anthropic-ratelimit-input-tokens-{}": Use(prompt_tokens=1),
    # Anthropic counts what is written, which is seldom near the limit.
    "anthropic-ratelimit-output-tokens-{}": Use(output_tokens=0.1),
}
_REMAINING = {pattern.format("remaining"): pattern for pattern in _LIMITS}


class Admitted(NamedTuple):
    """A request's own use, and the running totals as it was sent."""

    use: Use
    sent: Use
    ended: Use


@dataclass
class _Limit:
    weights: Use
    ends_at: float = 0
    """How much of the pacer's running total may be sent before the reset."""
    size: float | None = None
    resets_at: float | None = None
    renewed_after: float = 0
    """The number of the last request that was sent before its last reset."""

    def of(self, use: Use) -> float:
        return sum(map(operator.mul, self.weights, use))


class Pacer:
    """For one server. It sends no more than was said to remain, and starts over at the limit's reset.

    That suits both a limit that refills evenly and one with fixed windows.
    """

    def __init__(self, most_output_tokens: int) -> None:
        self._most_output_tokens = most_output_tokens
        self._limits: dict[str, _Limit] = {}
        self._sent, self._ended = Use(), Use()
        self._has_waited = False
        self._successes = 0
        self._turn = asyncio.Lock()
        self._reply = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        """Whether the server names no limit. Errors may lack the headers, so only answers show that."""
        return self._successes >= _SUCCESSES_WITHOUT_LIMITS and not self._limits

    async def admit(self, body: bytes) -> Admitted:
        use = Use(1, _as_text_bytes(body) / BYTES_PER_TOKEN, self._most_output_tokens)
        async with self._turn:
            if not (self._ended.requests or self._has_waited) and self._sent.requests >= _FIRST_REQUESTS:
                await self._next_reply(_FIRST_SECONDS)
                self._has_waited = True
            while (seconds := self._seconds_to_wait(use)) > 0:
                await self._next_reply(seconds)
            self._sent = self._sent.plus(use)
            return Admitted(use, self._sent, self._ended)

    def ended(self, request: Admitted, response: HttpResponse | None) -> None:
        self._ended = self._ended.plus(request.use)
        for name, pattern in _REMAINING.items():
            if response and name in response.headers:
                with suppress(ValueError):
                    self._hear(pattern, response.headers, request)
        self._reply.set()
        self._successes += response is not None and response.status < 300

    def _hear(self, pattern: str, headers: Mapping[str, str], request: Admitted) -> None:
        remaining, size, reset = (headers.get(pattern.format(part), "") for part in ("remaining", "limit", "reset"))
        if not float(remaining) >= 0:  # Azure says -1 where it has no limit.
            return
        seconds = _seconds(reset)
        limit = self._limits.setdefault(pattern, _Limit(_LIMITS[pattern]))
        if request.sent.requests > limit.renewed_after:
            # The server had surely counted this request and those that had ended, and perhaps all that were sent.
            least, most = (
                limit.of(counted) + float(remaining) for counted in (request.ended.plus(request.use), request.sent)
            )
            limit.ends_at = min(max(limit.ends_at, least), most)
        limit.size = float(size) if size.isdigit() and seconds <= 2 * _LONGEST_RESET else None
        limit.resets_at = max(limit.resets_at or 0, time.monotonic() + min(seconds, _LONGEST_RESET))

    def _seconds_to_wait(self, use: Use) -> float:
        now, seconds = time.monotonic(), 0.0
        for limit in self._limits.values():
            if limit.resets_at and now >= limit.resets_at:
                # The reset is only for the requests that the server has told of.
                limit.ends_at = limit.of(self._ended) + (limit.size or 0)
                limit.resets_at, limit.renewed_after = None, self._sent.requests
            if limit.of(self._sent.plus(use)) <= limit.ends_at:
                continue
            if limit.resets_at:
                seconds = max(seconds, limit.resets_at - now)
            elif self._sent.requests > self._ended.requests:
                seconds = max(seconds, _LONGEST_RESET)
            # Otherwise no reply is to come, and this request finds out what there is.
        return seconds

    async def _next_reply(self, seconds: float) -> None:
        self._reply.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._reply.wait()


def _as_text_bytes(body: bytes) -> int:
    """An image or a segment of audio takes far fewer tokens than text of its size."""
    if isinstance(body, Multipart):
        return len(_IMAGE_BYTES)
    return len(_IMAGE.sub(_IMAGE_BYTES, body) if b"base64" in body else body)


def _seconds(reset: str) -> float:
    """From `1m30s` or `20ms`, a number of seconds, or a time as a date or since 1970."""
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    if not reset:
        return _USUAL_RESET
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(reset))
    if seconds > 1e9:
        return (seconds / 1000 if seconds > 1e12 else seconds) - time.time()
    return seconds
