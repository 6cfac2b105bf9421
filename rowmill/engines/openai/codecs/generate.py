"""Chat completions and completions."""

import json
from typing import Any

import orjson

from rowmill._util import jsontext
from rowmill.engines.codec import Codec, HttpRequest, Target, token_count
from rowmill.engines.openai.codecs.samples import read_choice
from rowmill.engines.strict_schema import OPENAI, to_subset
from rowmill.errors import EngineDown
from rowmill.job.settings import RequestSettings
from rowmill.job.tools import FREE_CHOICES, as_openai_tools
from rowmill.types import GOOD_FINISH_REASONS, ChatPrompt, PairPrompt, Prompt, Reply, Request, Sample, TextPrompt

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


class GenerateCodec(Codec):
    def __init__(self, requests: RequestSettings, target: Target) -> None:
        super().__init__(requests, target)
        self._sampling = sampling = requests.sampling
        self._has_schema = requests.output_schema is not None
        self._renames_limit = "max_tokens" in target.adapted
        self._limit_field: str = target.options.get("max_tokens_field") or "max_tokens"
        # Only what was asked for: a server that lacks one of vLLM's own options may refuse it even at its default.
        fields = sampling.model_dump(exclude_defaults=True, exclude={"seed", "max_tokens", "logprobs"})
        fields["temperature"] = None if "temperature" in target.adapted else sampling.temperature
        leaves_seed_out = bool(target.urls) and sampling.seed is None and sampling.is_given("seed")
        self._sends_seed = not leaves_seed_out and "seed" not in target.adapted
        strict = self._strict_schema(requests.output_schema) if self._has_schema and target.urls else None
        if self._has_schema:
            schema: dict[str, Any] = {"name": "answer", "schema": requests.output_schema}
            if strict and "strict" not in target.adapted:
                schema |= {"schema": strict, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        self._chat_fields = self._over(_tool_fields(requests) | self._for_route(fields, is_chat=True))
        self._completion_fields = self._over(self._for_route(fields, is_chat=False))
        self.adaptable = self._sent_unasked(target, can_be_strict=bool(strict))
        self.given = given_fields(requests) | self.given
        if target.options.get("max_tokens_field"):
            self.given[self._limit_field] = "engine_options.max_tokens_field"
        self._continues = requests.continue_final_message
        self._chat_end = (
            None if self._continues or "messages" in self._extra_body else _after_a_field(self._chat_fields)
        )
        self._chat, self._completions = f"{self._v1}/chat/completions", f"{self._v1}/completions"
        self._may_be_ignored = sampling.n > 1 or sampling.min_tokens > 0 or sampling.ignore_eos
        self._may_be_ignored |= sampling.logprobs is not None

    def encode(self, request: Request) -> HttpRequest:
        has_seed = self._sends_seed and request.seed is not None
        if self._chat_end is not None and request.body.startswith(b'{"messages":'):
            # The usual request. Its messages are JSON already, and need not be read and written again.
            seed = b',"seed":%d' % (request.seed or 0) if has_seed and "seed" not in self._extra_body else b""
            return HttpRequest(self._chat, b"%b%b%b}" % (request.body[:-1], self._chat_end, seed))
        return self.encode_prompt(request.prompt(), {"seed": request.seed} if has_seed else None)

    def limit_field(self, max_tokens: int | None, *, is_chat: bool) -> dict[str, Any]:
        return {"max_completion_tokens" if is_chat and self._renames_limit else self._limit_field: max_tokens}

    def encode_prompt(self, prompt: Prompt, fields: dict[str, Any] | None) -> HttpRequest:
        """`fields` are this request's own. They win over the job's, but not over its `extra_body`."""
        body: dict[str, Any]
        if isinstance(prompt, ChatPrompt):
            path, body = self._chat, {"messages": prompt.messages, **self._chat_fields}
            if self._continues and prompt.messages[-1].get("role") == "assistant":
                # vLLM refuses the first without the second, whose default is true.
                body |= {"continue_final_message": True, "add_generation_prompt": False}
        else:
            assert not isinstance(prompt, PairPrompt)
            content = prompt.text if isinstance(prompt, TextPrompt) else prompt.tokens
            path, body = self._completions, {"prompt": content, **self._completion_fields}
        return HttpRequest(path, jsontext.dumps(self._over(body | fields) if fields else body))

    def _for_route(self, fields: dict[str, Any], *, is_chat: bool) -> dict[str, Any]:
        """With the options that chat and plain completions spell differently."""
        logprobs = logprob_fields(self._sampling.logprobs, is_chat=is_chat)
        return logprobs | fields | self.limit_field(self._sampling.max_tokens, is_chat=is_chat)

    def _sent_unasked(self, target: Target, *, can_be_strict: bool) -> frozenset[str]:
        sampling = self._sampling
        unasked = {
            "max_tokens": sampling.max_tokens and not target.options.get("max_tokens_field"),
            "temperature": not sampling.is_given("temperature"),
            "seed": not sampling.is_given("seed") and sampling.temperature != 0,
            "strict": can_be_strict and "response_format" not in self._extra_body,
        }
        return frozenset(name for name in unasked.keys() - self._extra_body.keys() if unasked[name])

    def _strict_schema(self, schema: Any) -> dict[str, Any] | None:
        strict = to_subset(schema, OPENAI)
        if causes := [*strict.obstacles, *(f"there is {keyword}" for keyword in strict.unenforced)]:
            self.schema_warning = (
                f"output_schema cannot be sent as strict, since {', and '.join(causes[:3])}. OpenAI and Azure then "
                "take it only as a hint, and an answer that breaks it is paid for and fails its row."
            )
        return None if causes else strict.schema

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
            _completion_tokens(usage),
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
        elif ended_freely and tokens is not None and sampling.ignore_eos and tokens < sampling.token_limit:
            ignored = "ignore_eos"
        elif sampling.logprobs is not None and ended_well and any(map(_lacks_logprobs, samples)):
            ignored = "logprobs"
        else:
            return
        raise EngineDown(f"sampling.{ignored}: the server ignores it. Remove it, or use a server that has it.")


def given_fields(requests: RequestSettings) -> dict[str, str]:
    """See `Codec.given`."""
    given = {name: f"sampling.{name}" for name in requests.sampling.asked_for()}
    if requests.output_schema is not None or requests.choices:
        given["response_format"] = "choices" if requests.choices else "output_schema"
    return given | ({"tool_choice": "tool_choice", "tools": "tools"} if requests.tools else {})


def logprob_fields(top_tokens: int | None, *, is_chat: bool) -> dict[str, Any]:
    if top_tokens is None:
        return {}
    return {"logprobs": True, "top_logprobs": top_tokens} if is_chat else {"logprobs": top_tokens}


def _after_a_field(fields: dict[str, Any]) -> bytes:
    """As they stand in a JSON object, after its first field."""
    return b"," + jsontext.dumps(fields)[1:-1] if fields else b""


def _lacks_logprobs(sample: Sample) -> bool:
    return bool(sample.text.strip()) and not sample.logprobs


def _tool_fields(requests: RequestSettings) -> dict[str, Any]:
    if not requests.tools:
        return {}
    choice = requests.tool_choice
    return {
        "tools": as_openai_tools(requests.tools),
        "tool_choice": choice if choice in FREE_CHOICES else {"type": "function", "function": {"name": choice}},
    }


def _completion_tokens(usage: dict[str, Any]) -> int | None:
    """Gemini bills for thinking, but has it only in the total."""
    prompt, completion, total = (token_count(usage.get(name)) for name in _COUNTS)
    return max(completion, total - prompt) if total and prompt and completion is not None else completion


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
