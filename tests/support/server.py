"""A fake OpenAI-compatible server, for faults and volume. Its own count of requests is the tests' witness."""

import asyncio
import inspect
import json
import socket
import threading
import time

from aiohttp import web


def prompt_of(body):
    return body["messages"][-1]["content"] if "messages" in body else body.get("prompt")


def error(status, message="no", headers=None, **details):
    return web.json_response({"error": {"message": message, **details}}, status=status, headers=headers)


def completion(body):
    """Echoes the prompt, a word for a token, with the seed if there is one."""
    words = f"echo {prompt_of(body)}".split(" ")
    limit = body.get("max_tokens", 10**9)
    choices = []
    for index in range(body.get("n", 1)):
        text = " ".join(words[:limit]) + (f" #{body['seed'] + index}" if "seed" in body else "")
        content = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        choices.append({"index": index, "finish_reason": "length" if len(words) > limit else "stop", **content})
    return {"choices": choices, "usage": {"prompt_tokens": len(words) - 1, "completion_tokens": min(len(words), limit)}}


def saying(text):
    """A reply whose answer is this text."""
    return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})


def is_control(body):
    """Whether this is the small request by which Rowmill tells a row's fault from the server's."""
    match body:
        case {"messages": [*_, {"content": "Say OK."}]} | {"prompt": "Say OK."} | {"input": "OK"}:
            return True
        case {"query": "OK"}:
            return True
        case {"file": bytes(wav)}:  # A second of silence.
            return len(wav) < 64_100 and wav.endswith(bytes(64_000))
    return False


async def form_of(request):
    """Its fields, with a file as its bytes."""
    form = {}
    async for part in await request.multipart():
        content = b""
        while chunk := await part.read_chunk(2**20):  # `read` takes no more than that in all.
            content += chunk
        form[part.name] = content if part.filename else content.decode()
    return form


class FakeServer:
    """Set `fault` to a function, or an async one, of the body. What it returns is sent instead; None answers as usual,
    and "reset" drops the connection.

    Rowmill's control requests meet the same `fault`, but are kept in `controls`, apart from the rows' requests.
    """

    def __init__(self):
        self.fault = None
        self.roots = {}  # What /models says stands behind each name.
        self.port = 0
        self.forget()
        self._in_flight = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = None
        self.start()

    def forget(self):
        self.bodies, self.paths, self.headers, self.times, self.loads = [], [], [], [], []
        self.controls = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    def start(self):
        """Listens again on the same port after `stop`."""
        listener = socket.create_server(("127.0.0.1", self.port), backlog=4096)
        self.port = listener.getsockname()[1]

        async def serve():
            self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
            await self._runner.setup()
            await web.SockSite(self._runner, listener).start()

        asyncio.run_coroutine_threadsafe(serve(), self._loop).result()

    def stop(self):
        if self._runner:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._runner = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle(self, request):
        if request.method == "GET":
            return web.json_response({"data": [{"id": name, "root": root} for name, root in self.roots.items()]})
        is_form = request.content_type == "multipart/form-data"
        body = await form_of(request) if is_form else json.loads(await request.content.read())
        self._in_flight += 1
        if is_control(body):
            self.controls.append(body)
        else:
            self.paths.append(request.path_qs)
            self.headers.append(dict(request.headers))
            self.times.append(time.monotonic())
            self.loads.append(self._in_flight)
            self.bodies.append(body)
        try:
            reply = self.fault(body) if self.fault else None
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self._in_flight -= 1
        if isinstance(reply, str):
            request.transport.abort()
            return web.Response()
        return web.json_response(self.usual_reply(request, body)) if reply is None else reply

    def usual_reply(self, request, body):
        return completion(body)
