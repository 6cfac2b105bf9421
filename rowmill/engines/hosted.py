"""What the engines for providers' APIs share: keys and headers, pacing, adapting, and a Batch API."""

import asyncio
from abc import abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import ClassVar, Self

from rowmill._util import jsontext
from rowmill.engines.adapting import Adapter
from rowmill.engines.base import Engine
from rowmill.engines.batch_api import BATCH_OPTIONS, BatchApi, batch_limits
from rowmill.engines.codec import Codec, Target
from rowmill.engines.http import HttpClient, api_key, headers_of
from rowmill.engines.recordings import Recordings
from rowmill.errors import BadJob, did_you_mean
from rowmill.job.settings import EngineSettings, ImageSettings
from rowmill.media.images import inline_images
from rowmill.types import ChatPrompt, Model, Reply, Request

_KEY_HEADERS = {"authorization", "api-key", "x-api-key"}


class HostedEngine(Engine):
    codecs: ClassVar[dict[str, type[Codec]]]
    """By `RequestSettings.kind`."""
    own_options: ClassVar[tuple[str, ...]]
    key_variable: ClassVar[str]
    may_take_only_batches: ClassVar[bool] = False
    """Whether a model may refuse every request online, and still serve batches."""

    def __init__(self, settings: EngineSettings, model: Model) -> None:
        super().__init__(settings, model)
        known = ("extra_body", *self.own_options, *BATCH_OPTIONS)
        for name in settings.options:
            if name not in known:
                hint = did_you_mean(name, known) or " Set it on the server, or put a request field in extra_body."
                raise BadJob(f"engine_options.{name}: the {model.engine} engine cannot honour it.{hint}")
        batch_limits(settings.options)
        codec, target = self.codecs[settings.requests.kind], Target(model.name, settings.server.urls, settings.options)
        self.adapter = Adapter(
            lambda adapted: codec(settings.requests, replace(target, adapted=adapted)),
            lambda option: self.on_adapted(option),
        )
        self.concurrency = 256 * len(settings.server.urls)
        # One at a time, so that `concurrency` stays the most requests that a server gets.
        self._recordings = Recordings(settings.images, segments_at_once=1)

    @classmethod
    def rows_name_the_model(cls, settings: EngineSettings) -> bool:
        return cls.codecs[settings.requests.kind].rows_choose_target

    @classmethod
    def environment_variables(cls, settings: EngineSettings) -> list[str]:
        default = None if settings.server.api_key_block else cls._default_key_variable(settings)
        return super().environment_variables(settings) or ([default] if default else [])

    @classmethod
    def _default_key_variable(cls, settings: EngineSettings) -> str | None:
        # A raw job's URL can be anyone's, and a job with a key in a header has named its own.
        has_own = not _KEY_HEADERS.isdisjoint(map(str.lower, settings.server.headers))
        return None if has_own or cls.rows_name_the_model(settings) else cls.key_variable

    def schema_warning(self) -> str | None:
        return self.adapter.codec.schema_warning

    def small_request(self, like: Request) -> Request | None:
        return self.adapter.codec.small_request(like)

    @abstractmethod
    def batch_api(self) -> AbstractAsyncContextManager[BatchApi]:
        """Needs no entering of the engine."""

    async def __aenter__(self) -> Self:
        urls = [self.adapter.codec.base_url(url) for url in self.settings.server.urls]
        self._client = await self.client(urls, self.settings.server.request_timeout).__aenter__()
        self._client.pace(self.settings.most_completion_tokens)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._client.__aexit__()

    async def infer(self, request: Request) -> Reply:
        if self.settings.requests.has_audio:
            return await self._recordings.transcribe(request, self._ask)
        return await self._ask(request)

    async def _ask(self, request: Request) -> Reply:
        if request.attachments:
            request = await load_images(request, self.settings.images)
        return await self.adapter.ask(request, self._client.send)

    def client(self, urls: list[str], timeout: float) -> HttpClient:
        """Raises BadJob for a secret that is not set."""
        server = self.settings.server
        key = api_key(server, self._default_key_variable(self.settings))
        own = headers_of(server)
        usual = {name: value for name, value in self._usual_headers(key).items() if name not in map(str.lower, own)}
        classify = self.adapter.codec.classify_error
        return HttpClient(urls, key=key, headers=usual | own, timeout=timeout, classify_error=classify)

    def _usual_headers(self, key: str | None) -> dict[str, str]:
        """In lower case, and beside the bearer token."""
        return {}


async def load_images(request: Request, images: ImageSettings) -> Request:
    """With its images in its body. They are loaded away from the event loop."""
    return await asyncio.to_thread(_with_images_inline, request, images)


def _with_images_inline(request: Request, images: ImageSettings) -> Request:
    prompt = request.prompt()
    assert isinstance(prompt, ChatPrompt)
    messages = inline_images(prompt.messages, request.attachments, images)
    return request._replace(body=jsontext.dumps({"messages": messages}), attachments=None)
