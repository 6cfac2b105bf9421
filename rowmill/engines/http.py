"""The one HTTP client of every engine: it spreads requests over servers, and turns faults into the three errors."""

import asyncio
import logging
import os
import time
import urllib.request
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any, Self

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from rowmill._util import secrets
from rowmill._util.process import file_limit, many_open_files, spare_sockets
from rowmill.engines.multipart import Multipart
from rowmill.engines.pacing import Pacer
from rowmill.engines.statuses import HttpResponse, classify_status
from rowmill.engines.unix_socket import QueueingConnector
from rowmill.errors import BadJob, EngineDown, Refused, RetryLater, Throttled, Unreachable
from rowmill.job.settings import ServerSettings

log = logging.getLogger(__name__)

_FAULTS_BEFORE_REST = 3
_LONGEST_REST = 30.0
_LONGEST_TRANSFER = 2 * 3600


def api_key(server: ServerSettings, default_variable: str | None = None) -> str | None:
    if server.api_key_block:
        return secrets.reveal(f"block:{server.api_key_block}")
    if server.api_key_env:
        return secrets.reveal(f"env:{server.api_key_env}")
    if default_variable and os.environ.get(default_variable, "").strip():
        return secrets.reveal(f"env:{default_variable}")
    return None


def headers_of(server: ServerSettings) -> dict[str, str]:
    """With the secrets that they name."""
    headers = {}
    for name in server.headers:
        try:
            value = headers[name] = secrets.reveal(server.headers[name])
        except BadJob as error:
            raise BadJob(f"headers.{name}: {error}") from None
        if not value.isprintable():
            raise BadJob(f"headers.{name}: its secret holds a line break. Make it one line.")
        if secrets.is_reference(server.headers[name]):
            secrets.hide(value.rpartition(" ")[2])  # A server echoes a token without the word before it.
    return headers


class _Server:
    def __init__(self, address: str, key: str | None, headers: Mapping[str, str]) -> None:
        url = URL(address)
        self.name = secrets.redact(address)
        self.headers = CIMultiDict({"Content-Type": "application/json"})
        if url.user or url.password:
            pair = b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            secrets.hide(pair)
            self.headers["Authorization"] = f"Basic {pair}"
        elif key:
            self.headers["Authorization"] = f"Bearer {key}"
        self.headers.update(headers)
        self._base = url.with_user(None)
        self._urls: dict[str, URL] = {}
        # aiohttp's own trust_env would look the proxy up again for every request.
        direct = url.host in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(url.host or "")
        self.proxy = None if direct else urllib.request.getproxies().get(url.scheme)
        self.in_flight = 0
        self.faults = 0
        self.rests_until = 0.0
        self.has_refused_good_rows = False
        self.sockets = asyncio.Semaphore()
        self.pacer: Pacer | None = None

    def url(self, path: str) -> URL:
        if path not in self._urls:
            joined = self._base.with_path(self._base.path.rstrip("/") + path, keep_query=True)
            self._urls[path] = joined if path else self._base
        return self._urls[path]

    def blame(self, faults: int) -> None:
        self.faults += faults
        if self.faults >= _FAULTS_BEFORE_REST and self.rests_until < time.monotonic():
            self.rests_until = time.monotonic() + min(_LONGEST_REST, self.faults / _FAULTS_BEFORE_REST)

    def blame_for(self, refusal: Refused) -> None:
        """Another server has answered the request."""
        self.blame(_FAULTS_BEFORE_REST)
        if not self.has_refused_good_rows:
            log.warning("%s refuses requests that others answer, so they get its share. %s", self.name, refusal)
        self.has_refused_good_rows = True

    def load(self, now: float) -> tuple[bool, int]:
        # A server that keeps failing gets one request at a time until it answers.
        suspect = self.faults >= _FAULTS_BEFORE_REST and (self.rests_until > now or self.in_flight > 0)
        return suspect, self.in_flight


class HttpClient:
    def __init__(
        self,
        urls: Sequence[str],
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        socket: str | None = None,
        classify_error: Callable[[HttpResponse], Exception] = classify_status,
    ) -> None:
        self._servers = [_Server(url, key, headers or {}) for url in urls]
        self._timeout = timeout
        self._socket = socket
        self._classify_error = classify_error
        self._limits = ExitStack()
        self._turn = 0
        self._has_waited_for_a_socket = False

    async def __aenter__(self) -> Self:
        self._limits.enter_context(many_open_files())  # Each request in flight is a socket.
        # A share for each server, since a connection that is idle stays open.
        self._sockets_each = max(1, spare_sockets() // len(self._servers))
        for server in self._servers:
            server.sockets = asyncio.Semaphore(self._sockets_each)
        self._session = aiohttp.ClientSession(
            connector=QueueingConnector(self._socket) if self._socket else aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=15),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with self._limits:
            await self._session.close()

    @property
    def name(self) -> str:
        """Of its first server, for messages."""
        return self._servers[0].name

    def pace(self, most_output_tokens: int) -> None:
        """From now on, `send` keeps to the rate limits in each server's headers."""
        for server in self._servers:
            server.pacer = Pacer(most_output_tokens)

    async def call(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str | int] | None = None,
        body: bytes | IO[bytes] | aiohttp.FormData | None = None,
        into: IO[bytes] | None = None,
    ) -> bytes:
        """For files and batches, on the only server. A reply goes `into` a file if one is given.

        It may be large, so the time-out is for a silence and not for the whole.
        """
        [server] = self._servers
        headers = server.headers.copy()
        if isinstance(body, aiohttp.FormData):
            del headers["Content-Type"]
        url = server.url(path).update_query(query or {})
        timeout = aiohttp.ClientTimeout(total=_LONGEST_TRANSFER, sock_connect=15, sock_read=self._timeout)
        response = await self._request(server, method, url, into, data=body, headers=headers, timeout=timeout)
        if not 200 <= response.status < 300:
            raise classify_status(response)
        return response.body

    def send(self, path: str, body: bytes | None = None) -> Awaitable[bytes]:
        """Posts the body to a server's URL plus `path`, or gets that without a body. Gives a 2xx reply's bytes."""
        if len(self._servers) == 1:
            return self._send(self._servers[0], path, body)
        return self._send_to_least_busy(path, body)

    async def _send_to_least_busy(self, path: str, body: bytes | None) -> bytes:
        self._turn = (self._turn + 1) % len(self._servers)
        untried = self._servers[self._turn :] + self._servers[: self._turn]
        # A member whose credit is spent refuses every row, so a refusal counts only if all members give it.
        refusals: dict[_Server, Refused] = {}
        fault: RetryLater | None = None
        while untried:
            now = time.monotonic()
            server = min(untried, key=lambda server: server.load(now))
            untried.remove(server)
            server.in_flight += 1
            try:
                reply = await self._send(server, path, body)
            except Refused as error:
                refusals[server] = error
            except Unreachable as error:
                server.blame(_FAULTS_BEFORE_REST)
                fault = error
            except RetryLater as error:
                server.blame(1)
                if not refusals or isinstance(error, Throttled):
                    raise
                fault = error
            else:
                server.faults = 0
                for other, refusal in refusals.items():
                    other.blame_for(refusal)
                return reply
            finally:
                server.in_flight -= 1
        if not refusals:
            assert fault is not None
            raise fault
        refusal = next(iter(refusals.values()))
        raise RetryLater(*refusal.failure) if fault else refusal

    async def _send(self, server: _Server, path: str, body: bytes | None) -> bytes:
        if body is None:  # A health check must not wait behind the requests.
            return self._body_of(await self._request(server, "GET", server.url(path), headers=server.headers))
        url, headers, pacer = server.url(path), server.headers, server.pacer
        if isinstance(body, Multipart):
            headers = headers.copy()
            headers["Content-Type"] = body.content_type
        if not self._has_waited_for_a_socket and server.sockets.locked():
            self._warn_of_few_sockets()
        await server.sockets.acquire()
        admitted = response = None
        try:
            admitted = await pacer.admit(body) if pacer and not pacer.is_idle else None
            response = await self._request(server, "POST", url, data=body, headers=headers)
        finally:
            server.sockets.release()
            if pacer and admitted:
                pacer.ended(admitted, response)
        return self._body_of(response)

    def _warn_of_few_sockets(self) -> None:
        self._has_waited_for_a_socket = True
        log.warning(
            "This process may open only %d files, so at most %d requests are in flight. For more, raise ulimit -n.",
            file_limit(),
            self._sockets_each * len(self._servers),
        )

    def _body_of(self, response: HttpResponse) -> bytes:
        if 200 <= response.status < 300:
            return response.body
        raise self._classify_error(response)

    async def _request(
        self, server: _Server, method: str, url: URL, into: IO[bytes] | None = None, **options: Any
    ) -> HttpResponse:
        if self._session.closed:  # Another request saw the engine die first, and is restarting it.
            raise Unreachable("no connection", f"{server.name} was stopped")
        try:
            response = await self._session.request(method, url, proxy=server.proxy, allow_redirects=False, **options)
            if into is None or response.status >= 300:
                # `read` gives the connection back, or closes it if it fails. `async with` would do both again.
                return HttpResponse(server.name, response.status, response.headers, await response.read())
            async with response:
                async for piece in response.content.iter_any():
                    into.write(piece)
            return HttpResponse(server.name, response.status, response.headers, b"")
        except aiohttp.ClientConnectorCertificateError as error:
            remedy = "Set SSL_CERT_FILE to its authority's certificate."
            raise EngineDown(f"{server.name}: {error.certificate_error}. {remedy}") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "os_error", "timed out")
            raise Unreachable("no connection", secrets.redact(f"{server.name}: {cause}")) from None
        except TimeoutError:
            raise RetryLater("timeout", f"no answer within request_timeout ({self._timeout:g} s)") from None
        except (aiohttp.ClientError, OSError) as error:
            raise RetryLater("connection lost", secrets.redact(f"{error}")) from None
