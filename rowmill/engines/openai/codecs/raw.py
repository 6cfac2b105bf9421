"""The user's own bodies, and the server's own replies."""

from typing import Any

import orjson

from rowmill._util import jsontext
from rowmill._util.secrets import redact
from rowmill.engines.http import HttpClient
from rowmill.engines.openai.codecs.base import Endpoint, bad_reply
from rowmill.engines.openai.routes import ALLOWED, V1, Address, address_of
from rowmill.engines.statuses import Refused
from rowmill.errors import BadJob, RowError
from rowmill.job import Job
from rowmill.types import Answer, Model, Request

_LONGEST_REFUSAL = 4000


class RawEndpoint(Endpoint):
    rows_choose_target = True

    def __init__(self, job: Job, model: Model, served_name: str | None) -> None:
        super().__init__(job, model, served_name)
        for name in job.engine_options.keys() & {"extra_body", "max_tokens_field"}:
            raise BadJob(f"engine_options.{name}: mode raw never alters a body. Write it into the lines.")
        address = address_of(job)
        self._paths = {route: address.path(route) for route in (None, V1, *ALLOWED)}

    def base_url(self, url: str) -> str:
        return Address.of(url).base

    def vllm_options(self) -> dict[str, Any]:
        # Without a list of hosts, vLLM fetches any picture that a body links to. No host has this name.
        return {} if self.job.image_access.web else {"allowed_media_domains": ["/"]}

    async def ask(self, client: HttpClient, request: Request) -> Answer:
        try:
            reply = await client.send(self._paths[request.route], request.body)
        except Refused as refusal:
            raise RowError(*_in_full(refusal.status, refusal.reply)) from None
        try:
            parsed = orjson.loads(reply)
        except ValueError:
            try:  # Python servers write NaN, and an answer cut off inside a character can hold half a surrogate pair.
                parsed = jsontext.loads(reply.decode("utf-8-sig", "replace"))
            except ValueError:
                raise bad_reply(reply) from None
            reply = jsontext.dumps(parsed)
        if type(parsed) is not dict:
            return Answer(reply)
        choices, usage = parsed.get("choices"), parsed.get("usage")
        # Gateways that have begun a 200 report a later failure in its body. Stored, it would never be asked again.
        if not choices and type(parsed.get("error")) is dict and "message" in parsed["error"]:
            raise RowError(*_in_full(200, reply))
        reason = _finish_reason(choices) if type(choices) is list else None
        if reason in ("abort", "error"):
            raise bad_reply(reply)
        if type(usage) is not dict:
            return Answer(reply, reason)
        return Answer(
            reply,
            reason,
            _count(usage.get("prompt_tokens", usage.get("input_tokens"))),
            _count(usage.get("completion_tokens", usage.get("output_tokens"))),
        )


def _in_full(status: int, reply: bytes) -> tuple[str, str, int]:
    """The formatters read the status and the server's own error object back from this."""
    said = redact(reply.decode(errors="replace")).strip()
    return f"HTTP {status}", said[:_LONGEST_REFUSAL] or "no reason given", status


def _finish_reason(choices: list[Any]) -> str | None:
    found = None
    for choice in choices:
        reason = choice.get("finish_reason") if type(choice) is dict else None
        if type(reason) is str and reason.isascii() and found in (None, "stop"):
            found = reason
    return found


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**62 else None
