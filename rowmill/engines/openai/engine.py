"""Any OpenAI-compatible server."""

import asyncio
from typing import Self

from rowmill._util import jsontext
from rowmill.engines.base import Engine, modes_among
from rowmill.engines.http import HttpClient, api_key
from rowmill.engines.openai.codecs import CODECS
from rowmill.engines.openai.codecs.base import Target
from rowmill.engines.openai.models import model_roots
from rowmill.errors import BadJob, did_you_mean
from rowmill.job.settings import EngineSettings, ImageSettings
from rowmill.media.images import inline_images
from rowmill.types import ChatPrompt, Model, Reply, Request

_OPTIONS = ("extra_body", "max_tokens_field")


class OpenAIEngine(Engine):
    modes = modes_among(CODECS)
    harmless_options = frozenset({"max_tokens_field"})

    def __init__(self, settings: EngineSettings, model: Model) -> None:
        super().__init__(settings, model)
        for name in settings.options:
            if name not in _OPTIONS:
                hint = did_you_mean(name, _OPTIONS) or " Set it on the server, or put a request field in extra_body."
                raise BadJob(f"engine_options.{name}: the openai engine cannot honour it.{hint}")
        target = Target(model.name, settings.server.urls, settings.options)
        self._codec = CODECS[settings.requests.kind](settings.requests, target)
        self.concurrency = 256 * len(settings.server.urls)

    @classmethod
    def rows_name_the_model(cls, settings: EngineSettings) -> bool:
        return CODECS[settings.requests.kind].rows_choose_target

    @classmethod
    def environment_variables(cls, settings: EngineSettings) -> list[str]:
        default = None if settings.server.api_key_block else cls._default_key_variable(settings)
        return super().environment_variables(settings) or ([default] if default else [])

    @classmethod
    def _default_key_variable(cls, settings: EngineSettings) -> str | None:
        # A raw job's URL can be anyone's, so it gets a key only when the job names one.
        return None if cls.rows_name_the_model(settings) else "OPENAI_API_KEY"

    def model_roots(self) -> tuple[str, ...]:
        if self.rows_name_the_model(self.settings):
            return ()
        server = self.settings.server
        try:
            key = api_key(server, self._default_key_variable(self.settings))
        except BadJob:  # A run whose answers are all stored needs no key.
            return ()
        return model_roots([self._codec.base_url(url) for url in server.urls], key, self.model.name)

    def small_request(self, like: Request) -> Request | None:
        return self._codec.small_request(like)

    async def __aenter__(self) -> Self:
        server = self.settings.server
        self._client = await HttpClient(
            [self._codec.base_url(url) for url in server.urls],
            key=api_key(server, self._default_key_variable(self.settings)),
            timeout=server.request_timeout,
            classify_error=self._codec.classify_error,
        ).__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._client.__aexit__()

    async def infer(self, request: Request) -> Reply:
        if request.attachments:
            request = await load_images(request, self.settings.images)
        return await self._codec.ask(request, self._client.send)


async def load_images(request: Request, images: ImageSettings) -> Request:
    """With its images in its body. They are loaded away from the event loop."""
    return await asyncio.to_thread(_with_images_inline, request, images)


def _with_images_inline(request: Request, images: ImageSettings) -> Request:
    prompt = request.prompt()
    assert isinstance(prompt, ChatPrompt)
    messages = inline_images(prompt.messages, request.attachments, images)
    return request._replace(body=jsontext.dumps({"messages": messages}), attachments=None)
