"""An OpenAI-compatible server that answers at once, in a process of its own, at as little cost as Python allows.

It parses no JSON. Its answer is the first `row-<digits>` in the request, so an output can be checked row by row.
It notes when each such request arrived; other requests, such as a client's probes, are answered and not counted.
"""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

MODEL = "instant"

_ROW = re.compile(rb"row-\d+")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_COMPLETION = (
    b'{"id":"1","object":"chat.completion","created":0,"model":"instant","choices":[{"index":0,'
    b'"message":{"role":"assistant","content":"%b"},"finish_reason":"stop"}],'
    b'"usage":{"prompt_tokens":50,"completion_tokens":4,"total_tokens":54}}'
)
_MODELS = b'{"object":"list","data":[{"id":"instant","object":"model"}]}'


class Traffic(NamedTuple):
    """Times are by time.monotonic(), which all of a machine's processes share."""

    requests: int
    first: float
    last: float
    steady_rate: float
    """Requests a second, leaving out the first and the last tenth of them."""


class InstantServer(NamedTuple):
    url: str
    """Ends in /v1."""

    def traffic(self) -> Traffic:
        """What has arrived since the last call."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/traffic") as reply:
            return Traffic(*json.load(reply))


@contextmanager
def instant_server() -> Iterator[InstantServer]:
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        command = [sys.executable, __file__, str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            server = InstantServer(f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
            listener.close()
            server.traffic()
            yield server


_arrivals = array("d")


def _take_traffic() -> bytes:
    times = _arrivals[:]
    del _arrivals[:]
    low, high = len(times) // 10, len(times) - 1 - len(times) // 10
    rate = (high - low) / (times[high] - times[low]) if high > low else 0
    return json.dumps([len(times), times[0], times[-1], rate] if times else [0, 0, 0, 0]).encode()


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport, self._pending = transport, b""

    def data_received(self, data: bytes) -> None:
        data = self._pending + data
        while (head := data.find(b"\r\n\r\n")) >= 0:
            length = _LENGTH.search(data, 0, head)
            end = head + 4 + (int(length[1]) if length else 0)
            if len(data) < end:
                break
            if row := _ROW.search(data, head, end):
                _arrivals.append(time.monotonic())
                body = _COMPLETION % row[0]
            elif data.startswith(b"POST"):
                body = _COMPLETION % b"ok"
            else:
                body = _take_traffic() if data.startswith(b"GET /v1/traffic ") else _MODELS
            self._transport.write(_REPLY % (len(body), body))
            if data.find(b"Connection: close", 0, head) >= 0:
                self._transport.close()
                return
            data = data[end:]
        self._pending = data


async def _serve(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    # Standard input closes when the benchmark ends, however it ends.
    loop.add_reader(sys.stdin.fileno(), os._exit, 0)
    server = await loop.create_server(_Connection, sock=socket.socket(fileno=descriptor), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    import uvloop

    uvloop.run(_serve(int(sys.argv[1])))
