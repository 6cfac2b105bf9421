"""One segment of a recording, to `/audio/transcriptions`."""

import orjson

from rowmill.engines.codec import Codec, HttpRequest, Target, token_count
from rowmill.engines.multipart import Multipart
from rowmill.engines.statuses import HttpResponse
from rowmill.errors import BadJob, Refused
from rowmill.job.settings import RequestSettings
from rowmill.types import Reply, Request, Transcript


class TranscribeCodec(Codec):
    def __init__(self, requests: RequestSettings, target: Target) -> None:
        super().__init__(requests, target)
        self._fields = self._over({"response_format": "json", "language": requests.language})
        if self._fields.get("stream") or not str(self._fields.get("response_format", "json")).endswith("json"):
            name = "stream" if self._fields.get("stream") else "response_format"
            raise BadJob(f"engine_options.extra_body.{name}: mode transcribe reads one reply in JSON. Remove it.")

    def encode(self, request: Request) -> HttpRequest:
        body = Multipart.of(self._fields, "audio.wav", "audio/wav", request.body)
        return HttpRequest(f"{self._v1}/audio/transcriptions", body)

    def classify_error(self, response: HttpResponse) -> Exception:
        error = super().classify_error(response)
        # vLLM's words when it has no decoder.
        if isinstance(error, Refused) and error.failure.detail == "Invalid or unsupported audio file.":
            remedy = "The file is a plain WAV, so vLLM may have no decoder: install `vllm[audio]` where it runs."
            error.failure = error.failure._replace(detail=f"{error.failure.detail} {remedy}")
        return error

    def _decode(self, body: bytes) -> Reply:
        parsed = orjson.loads(body)
        # A model that is billed by the second has no tokens here.
        text, usage = parsed["text"], parsed.get("usage") or {}
        if not isinstance(text, str):
            raise TypeError(text)
        return Reply(Transcript(text), token_count(usage.get("input_tokens")), token_count(usage.get("output_tokens")))
