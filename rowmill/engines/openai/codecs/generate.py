"""Chat completions and completions."""

import json
from typing import Any

import orjson

from rowmill._util import jsontext
from rowmill.engines.openai.codecs.base import Codec, HttpRequest, Target, token_count
from rowmill.errors import EngineDown, RowError
from rowmill.job.settings import RequestSettings
from rowmill.types import ChatPrompt, Reply, Request, Sample, TextPrompt, TokenLogprob, ToolCall


class GenerateCodec(Codec):
    def __init__(self, requests: RequestSettings, target: Target) -> None:
        super().__init__(requests, target)
        self._sampling = sampling = requests.sampling
        self._has_schema = requests.output_schema is not None
        # Only what was asked for: a server that lacks one of vLLM's own options may refuse it even at its default.
        fields = sampling.model_dump(exclude_defaults=True, exclude={"seed", "max_tokens"})
        fields[target.options.get("max_tokens_field") or "max_tokens"] = sampling.max_tokens
        fields["temperature"] = sampling.temperature
        if self._has_schema:
            schema = {"name": "answer", "schema": requests.output_schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        self._fields = fields | self._common_fields
        self._chat, self._completions = f"{self._v1}/chat/completions", f"{self._v1}/completions"
        self._may_be_ignored = sampling.n > 1 or sampling.min_tokens > 0 or sampling.ignore_eos

    def encode(self, request: Request) -> HttpRequest:
        prompt = request.prompt()
        body: dict[str, Any]
        if isinstance(prompt, ChatPrompt):
            path, body = self._chat, {"messages": prompt.messages}
        else:
            path, body = self._completions, {"prompt": prompt.text if isinstance(prompt, TextPrompt) else prompt.tokens}
        if request.seed is not None:
            body["seed"] = request.seed
        body.update(self._fields)
        return HttpRequest(path, jsontext.dumps(body))

    def _decode(self, body: bytes) -> Reply:
        parsed = _parse(body)
        choices, usage = parsed["choices"], parsed.get("usage") or {}
        if not choices:
            raise ValueError("no choices")
        if len(choices) > 1:
            choices.sort(key=lambda choice: choice.get("index", 0))
        samples = [_sample(choice) for choice in choices]
        reply = Reply(samples, token_count(usage.get("prompt_tokens")), token_count(usage.get("completion_tokens")))
        if self._may_be_ignored:
            self._refuse_ignored_options(reply, len(samples))
        return reply

    def _refuse_ignored_options(self, reply: Reply, samples: int) -> None:
        sampling, tokens = self._sampling, reply.completion_tokens
        ended_freely = not sampling.stop and not self._has_schema and reply.finish_reason == "stop"
        if samples != sampling.n:
            ignored = "n"
        elif ended_freely and tokens is not None and tokens < sampling.min_tokens:
            ignored = "min_tokens"
        elif ended_freely and tokens is not None and sampling.ignore_eos and tokens < sampling.max_tokens:
            ignored = "ignore_eos"
        else:
            return
        raise EngineDown(f"sampling.{ignored}: the server ignores it. Remove it, or use a server that has it.")


def _parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except ValueError:  # An answer cut off inside a character can hold half a surrogate pair.
        text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _sample(choice: dict[str, Any]) -> Sample:
    reason = choice.get("finish_reason")
    if reason in ("abort", "error") or not (reason is None or type(reason) is str):
        raise ValueError(reason)
    message = choice.get("message") or {}
    text = message["content"] if message else choice["text"]
    if type(text) is not str:
        text = _missing_text(text, reason, message.get("refusal"))
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    tool_calls, logprobs = message.get("tool_calls"), choice.get("logprobs")
    return Sample(
        text,
        reason,
        reasoning if type(reasoning) is str else None,
        _tool_calls(tool_calls) if tool_calls else (),
        _logprobs(logprobs) if logprobs else (),
    )


def _missing_text(text: Any, reason: str | None, refusal: Any) -> str:
    if text is None and reason in ("length", "stop") and not refusal:
        return ""  # A reasoning model can end before it writes any of its answer.
    if text is None and reason:
        raise RowError("no answer", str(refusal or reason))
    raise TypeError(text)


# Servers differ in these two. A form that is not OpenAI's is passed over, since it must not cost the row its text.
def _tool_calls(calls: Any) -> tuple[ToolCall, ...]:
    found = []
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"name": str(name), "arguments": str(arguments)}}:
                found.append(ToolCall(call.get("id"), name, arguments))
    return tuple(found)


def _logprobs(given: Any) -> tuple[TokenLogprob, ...]:
    match given:
        case {"content": list(entries)} if all(isinstance(entry, dict) for entry in entries):
            return tuple(TokenLogprob(entry.get("token", ""), entry.get("logprob")) for entry in entries)
        case {"tokens": list(tokens), "token_logprobs": list(logprobs)}:
            return tuple(map(TokenLogprob, tokens, logprobs))
    return ()
