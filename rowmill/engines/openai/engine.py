"""Any OpenAI-compatible server."""

from typing import Self

from rowmill.engines.base import Engine
from rowmill.engines.http import HttpClient, api_key
from rowmill.engines.openai.codecs import create_endpoint
from rowmill.errors import BadJob, did_you_mean
from rowmill.job import Job
from rowmill.types import Answer, Model, Request

_OPTIONS = ("extra_body", "max_tokens_field")


class OpenAIEngine(Engine):
    modes = ("generate", "embed", "raw")
    harmless_options = frozenset({"max_tokens_field"})

    def __init__(self, job: Job, model: Model) -> None:
        super().__init__(job, model)
        for name in job.engine_options:
            if name not in _OPTIONS:
                hint = did_you_mean(name, _OPTIONS) or " Set it on the server, or put a request field in extra_body."
                raise BadJob(f"engine_options.{name}: the openai engine cannot honour it.{hint}")
        self._endpoint = create_endpoint(job, model, model.name)
        self.concurrency = 256 * len(job.urls)

    async def __aenter__(self) -> Self:
        # A raw job's URL can be anyone's, so it gets a key only when the job names one.
        key = api_key(self.job, None if self.job.mode == "raw" else "OPENAI_API_KEY")
        self._client = await HttpClient(
            [self._endpoint.base_url(url) for url in self.job.urls],
            key=key,
            timeout=self.job.request_timeout,
            rows_choose_target=self._endpoint.rows_choose_target,
        ).__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._client.__aexit__()

    async def infer(self, request: Request) -> Answer:
        return await self._endpoint.ask(self._client, request)
