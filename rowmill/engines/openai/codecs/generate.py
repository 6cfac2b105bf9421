"""Chat completions and completions."""

import json
from typing import Any

import orjson

from rowmill._util import jsontext
from rowmill.engines.openai.codecs.base import Codec, HttpRequest, Target, token_count
from rowmill.engines.openai.codecs.samples import read_choice
from rowmill.errors import EngineDown
from rowmill.job.settings import RequestSettings
from rowmill.job.tools import FREE_CHOICES
from rowmill.types import GOOD_FINISH_REASONS, ChatPrompt, Prompt, Reply, Request, Sample, TextPrompt


class GenerateCodec(Codec):
    def __init__(self, requests: RequestSettings, target: Target) -> None:
        super().__init__(requests, target)
        self._sampling = sampling = requests.sampling
        self._has_schema = requests.output_schema is not None
        # Only what was asked for: a server that lacks one of vLLM's own options may refuse it even at its default.
        fields = sampling.model_dump(exclude_defaults=True, exclude={"seed", "max_tokens", "logprobs"})
        self.max_tokens_field: str = target.options.get("max_tokens_field") or "max_tokens"
        fields[self.max_tokens_field] = sampling.max_tokens
        fields["temperature"] = sampling.temperature
        if self._has_schema:
            schema = {"name": "answer", "schema": requests.output_schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        self._fields = fields | self._common_fields
        self._chat_fields = _tool_fields(requests) | logprob_fields(sampling.logprobs, is_chat=True) | self._fields
        self._completion_fields = logprob_fields(sampling.logprobs, is_chat=False) | self._fields
        self._continues = requests.continue_final_message
        self._chat, self._completions = f"{self._v1}/chat/completions", f"{self._v1}/completions"
        self._may_be_ignored = sampling.n > 1 or sampling.min_tokens > 0 or sampling.ignore_eos
        self._may_be_ignored |= sampling.logprobs is not None

    def encode(self, request: Request) -> HttpRequest:
        return self.encode_prompt(request.prompt(), None if request.seed is None else {"seed": request.seed})

    def encode_prompt(self, prompt: Prompt, fields: dict[str, Any] | None) -> HttpRequest:
        """`fields` are this request's own. They win over the job's, but not over its `extra_body`."""
        body: dict[str, Any]
        if isinstance(prompt, ChatPrompt):
            path, body = self._chat, {"messages": prompt.messages, **self._chat_fields}
            if self._continues and prompt.messages[-1].get("role") == "assistant":
                # vLLM refuses the first without the second, whose default is true.
                body |= {"continue_final_message": True, "add_generation_prompt": False}
        else:
            content = prompt.text if isinstance(prompt, TextPrompt) else prompt.tokens
            path, body = self._completions, {"prompt": content, **self._completion_fields}
        if fields:
            body |= fields | self._common_fields
        return HttpRequest(path, jsontext.dumps(body))

    def _decode(self, body: bytes) -> Reply:
        parsed = parse_json(body)
        choices, usage = parsed["choices"], parsed.get("usage") or {}
        if not choices:
            raise ValueError("no choices")
        if len(choices) > 1:
            choices.sort(key=lambda choice: choice.get("index", 0))
        samples = [read_choice(choice) for choice in choices]
        reply = Reply(
            samples,
            token_count(usage.get("prompt_tokens")),
            token_count(usage.get("completion_tokens")),
            _detail(usage, "prompt_tokens_details", "cached_tokens", "prompt_cache_hit_tokens"),
            _detail(usage, "completion_tokens_details", "reasoning_tokens", "reasoning_tokens"),
        )
        if self._may_be_ignored:
            self._refuse_ignored_options(reply, samples)
        return reply

    def _refuse_ignored_options(self, reply: Reply, samples: list[Sample]) -> None:
        sampling, tokens = self._sampling, reply.completion_tokens
        ended_freely = not sampling.stop and not self._has_schema and reply.finish_reason == "stop"
        ended_well = (reply.finish_reason or "stop").lower() in GOOD_FINISH_REASONS
        # A filter may put one choice in the place of all.
        if len(samples) != sampling.n and ended_well:
            ignored = "n"
        elif ended_freely and tokens is not None and tokens < sampling.min_tokens:
            ignored = "min_tokens"
        elif ended_freely and tokens is not None and sampling.ignore_eos and tokens < sampling.max_tokens:
            ignored = "ignore_eos"
        elif sampling.logprobs is not None and ended_well and any(map(_lacks_logprobs, samples)):
            ignored = "logprobs"
        else:
            return
        raise EngineDown(f"sampling.{ignored}: the server ignores it. Remove it, or use a server that has it.")


def logprob_fields(top_tokens: int | None, *, is_chat: bool) -> dict[str, Any]:
    if top_tokens is None:
        return {}
    return {"logprobs": True, "top_logprobs": top_tokens} if is_chat else {"logprobs": top_tokens}


def _lacks_logprobs(sample: Sample) -> bool:
    return bool(sample.text.strip()) and not sample.logprobs


def _tool_fields(requests: RequestSettings) -> dict[str, Any]:
    if not requests.tools:
        return {}
    choice = requests.tool_choice
    return {
        "tools": [{"type": "function", "function": tool} for tool in requests.tools],
        "tool_choice": choice if choice in FREE_CHOICES else {"type": "function", "function": {"name": choice}},
    }


def _detail(usage: dict[str, Any], section: str, name: str, name_at_the_top: str) -> int | None:
    """OpenAI has it in a section. DeepSeek has the cached tokens at the top, and SGLang the reasoning tokens."""
    details = usage.get(section)
    return token_count(details[name] if type(details) is dict and name in details else usage.get(name_at_the_top))


def parse_json(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except ValueError:  # An answer cut off inside a character can hold half a surrogate pair.
        text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
