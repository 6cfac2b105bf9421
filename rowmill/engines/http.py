"""The one HTTP client of every engine: it spreads requests over servers, and turns faults into the three errors."""

import os
import resource
import time
import urllib.request
from base64 import b64encode
from contextlib import suppress
from typing import Self

import aiohttp
from yarl import URL

from rowmill._util import secrets
from rowmill.engines.statuses import error_for
from rowmill.errors import EngineDown, RetryLater, Unreachable
from rowmill.job import Job

_FAULTS_BEFORE_REST = 3
_LONGEST_REST = 30.0


def api_key(job: Job, default_variable: str | None = None) -> str | None:
    if job.api_key_block:
        return secrets.reveal(f"block:{job.api_key_block}")
    variable = job.api_key_env or (default_variable if os.environ.get(default_variable or "", "").strip() else None)
    return secrets.reveal(f"env:{variable}") if variable else None


class _Server:
    def __init__(self, address: str, key: str | None) -> None:
        url = URL(address)
        self.name = secrets.redact_settings(address)
        self.headers = {"Content-Type": "application/json"}
        if url.user or url.password:
            pair = b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            secrets.remember(pair)
            self.headers["Authorization"] = f"Basic {pair}"
        elif key:
            self.headers["Authorization"] = f"Bearer {key}"
        self._base = url.with_user(None)
        self._urls: dict[str, URL] = {}
        # aiohttp's own trust_env would look the proxy up again for every request.
        direct = url.host in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(url.host or "")
        self.proxy = None if direct else urllib.request.getproxies().get(url.scheme)
        self.in_flight = 0
        self.faults = 0
        self.rests_until = 0.0

    def url(self, path: str) -> URL:
        if path not in self._urls:
            joined = self._base.with_path(self._base.path.rstrip("/") + path, keep_query=True)
            self._urls[path] = joined if path else self._base
        return self._urls[path]

    def blame(self, faults: int) -> None:
        self.faults += faults
        if self.faults >= _FAULTS_BEFORE_REST and self.rests_until < time.monotonic():
            self.rests_until = time.monotonic() + min(_LONGEST_REST, self.faults / _FAULTS_BEFORE_REST)

    def load(self, now: float) -> tuple[bool, int]:
        # A server that keeps failing gets one request at a time until it answers.
        suspect = self.faults >= _FAULTS_BEFORE_REST and (self.rests_until > now or self.in_flight > 0)
        return suspect, self.in_flight


class HttpClient:
    def __init__(
        self,
        urls: list[str],
        *,
        key: str | None = None,
        timeout: float | None = None,
        socket: str | None = None,
        rows_choose_target: bool = False,
    ) -> None:
        self._servers = [_Server(url, key) for url in urls]
        self._timeout = timeout
        self._socket = socket
        self._rows_choose_target = rows_choose_target
        self._turn = 0

    async def __aenter__(self) -> Self:
        _allow_many_sockets()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self._socket, limit=0) if self._socket else aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=15),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.close()

    async def send(self, path: str, body: bytes | None = None) -> bytes:
        """Posts the body to a server's URL plus `path`, or gets that without a body. Returns a 2xx reply's bytes."""
        if len(self._servers) == 1:
            return await self._send(self._servers[0], path, body)
        self._turn = (self._turn + 1) % len(self._servers)
        untried = self._servers[self._turn :] + self._servers[: self._turn]
        while True:
            now = time.monotonic()
            server = min(untried, key=lambda server: server.load(now))
            untried.remove(server)
            server.in_flight += 1
            try:
                reply = await self._send(server, path, body)
            except Unreachable:
                server.blame(_FAULTS_BEFORE_REST)
                if not untried:
                    raise
            except RetryLater:
                server.blame(1)
                raise
            else:
                server.faults = 0
                return reply
            finally:
                server.in_flight -= 1

    async def _send(self, server: _Server, path: str, body: bytes | None) -> bytes:
        if self._session.closed:  # Another request saw the engine die first, and is restarting it.
            raise Unreachable("no connection", f"{server.name} was stopped")
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                server.url(path),
                data=body,
                headers=server.headers,
                proxy=server.proxy,
                allow_redirects=False,
            ) as response:
                reply = await response.read()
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
        if 200 <= response.status < 300:
            return reply
        raise error_for(
            server.name, response.status, response.headers, reply, rows_choose_target=self._rows_choose_target
        )


def _allow_many_sockets() -> None:
    """Each request in flight is a socket, and the usual limit of 1,024 (256 on macOS) is too few for a GPU."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65_536, 10_240, hard):
        with suppress(ValueError, OSError):
            if soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
