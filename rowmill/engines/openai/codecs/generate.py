"""Chat completions and completions."""

import asyncio
import json
from typing import Any

import orjson

from rowmill.engines.http import HttpClient
from rowmill.engines.openai.codecs.base import Endpoint, bad_reply
from rowmill.errors import EngineDown, RowError
from rowmill.job import Job
from rowmill.types import Answer, Model, Request


class GenerateEndpoint(Endpoint):
    def __init__(self, job: Job, model: Model, served_name: str | None) -> None:
        super().__init__(job, model, served_name)
        sampling = job.sampling
        # Only what was asked for: a server that lacks one of vLLM's own options may refuse it even at its default.
        settings = sampling.model_dump(exclude_defaults=True, exclude={"seed", "max_tokens"})
        settings[job.engine_options.get("max_tokens_field") or "max_tokens"] = sampling.max_tokens
        settings["temperature"] = sampling.temperature
        if job.output_schema is not None:
            schema = {"name": "answer", "schema": job.output_schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": schema}
        self._tail = b"," + orjson.dumps(settings | self.common)[1:]
        self._chat, self._completions = f"{self.v1}/chat/completions", f"{self.v1}/completions"
        self._may_be_ignored = sampling.n > 1 or sampling.min_tokens > 0 or sampling.ignore_eos

    def vllm_options(self) -> dict[str, Any]:
        # Otherwise the model's generation_config.json would fill in sampling options that the job leaves out.
        options: dict[str, Any] = {"generation_config": "vllm"}
        if self.job.output_schema is not None:
            # Left free to choose, a small model can write white space until max_tokens.
            options["structured_outputs_config"] = {"backend": "guidance", "disable_any_whitespace": True}
        return options

    async def ask(self, client: HttpClient, request: Request) -> Answer:
        body = await asyncio.to_thread(self._with_images, request) if request.attachments else request.body
        chat = body.startswith(b'{"messages"')
        seed = b"" if request.seed is None else b',"seed":%d' % request.seed
        reply = await client.send(self._chat if chat else self._completions, body[:-1] + seed + self._tail)
        try:
            return self._answer(reply, chat)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise bad_reply(reply) from None

    def _with_images(self, request: Request) -> bytes:
        from rowmill.media.images import inline_images

        messages = orjson.loads(request.body)["messages"]
        return orjson.dumps({"messages": inline_images(messages, request.attachments, self.job)})

    def _answer(self, reply: bytes, chat: bool) -> Answer:
        try:
            parsed = orjson.loads(reply)
        except ValueError:  # An answer cut off inside a character can hold half a surrogate pair.
            text = json.dumps(json.loads(reply.decode(errors="replace")), ensure_ascii=False)
            parsed = orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        choices = parsed["choices"]
        reason = choices[0].get("finish_reason")
        if len(choices) > 1:
            choices.sort(key=lambda choice: choice.get("index", 0))
            reason = next((c["finish_reason"] for c in choices if c.get("finish_reason") != "stop"), reason)
        texts = [choice["message"]["content"] if chat else choice["text"] for choice in choices]
        if reason in ("abort", "error") or not (reason is None or type(reason) is str):
            raise ValueError(reason)
        for number, text in enumerate(texts):
            if type(text) is not str:
                texts[number] = _missing_text(choices[number], text)
        usage = parsed.get("usage") or {}
        answer = Answer(
            orjson.dumps(texts), reason, _count(usage.get("prompt_tokens")), _count(usage.get("completion_tokens"))
        )
        if self._may_be_ignored:
            self._refuse_ignored_options(answer, len(texts))
        return answer

    def _refuse_ignored_options(self, answer: Answer, texts: int) -> None:
        sampling, tokens = self.job.sampling, answer.completion_tokens
        free = not sampling.stop and self.job.output_schema is None and answer.finish_reason == "stop"
        ignored = {
            "n": texts != sampling.n,
            "min_tokens": free and tokens is not None and tokens < sampling.min_tokens,
            "ignore_eos": free and sampling.ignore_eos and tokens is not None and tokens < sampling.max_tokens,
        }
        for name in (name for name, was_ignored in ignored.items() if was_ignored):
            raise EngineDown(f"sampling.{name}: the server ignores it. Remove it, or use a server that has it.")


def _missing_text(choice: dict[str, Any], text: Any) -> str:
    reason = choice.get("finish_reason")
    if text is None and reason in ("length", "stop") and not choice.get("message", {}).get("refusal"):
        return ""  # A reasoning model can end before it writes any of its answer.
    if text is None and reason:
        raise RowError("no answer", f"{choice.get('message', {}).get('refusal') or reason}")
    raise TypeError(text)


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**62 else None
