"""Text from a language model, and the rest of its reply."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill._util import jsontext
from rowmill._util.humanize import count
from rowmill.errors import RowError
from rowmill.job.settings import ModeSettings, RequestSettings
from rowmill.modes.prompted import Prompted
from rowmill.modes.reasoning import split_reasoning
from rowmill.modes.structured import Structure
from rowmill.modes.tool_calls import ToolCalls, as_openai_call
from rowmill.store import Answer
from rowmill.store.answers import TOKEN_DETAILS, read_single_texts, read_texts
from rowmill.store.index import Wanted
from rowmill.types import Model, Request

_TOKEN = {"token": pa.string(), "logprob": pa.float64()}
_LOGPROBS = pa.list_(pa.struct(_TOKEN | {"top_logprobs": pa.list_(pa.struct(_TOKEN))}))


class Generate(Prompted):
    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        requests = settings.requests
        sampling, output_schema = requests.sampling, requests.output_schema
        self._gives_list = sampling.n > 1
        self._structure = Structure(output_schema) if output_schema is not None else None
        self._tool_calls = ToolCalls(requests.tools) if requests.tools else None
        self._more = self.more_fields(settings)

        # Defaults are left out, so that a new sampling option does not change the keys of jobs that never use it.
        self.key_settings = sampling.model_dump(exclude_defaults=True, exclude={"max_tokens"})
        if self._sampled or sampling.max_tokens is None:
            self.key_settings["max_tokens"] = sampling.max_tokens
        else:
            self.max_tokens = sampling.max_tokens
        # As text, since the order of a schema's properties is the order in which the model writes them.
        if self._structure:
            self.key_settings["output_schema"] = json.dumps(output_schema)
        if requests.tools:
            self.key_settings |= {"tools": json.dumps(requests.tools), "tool_choice": requests.tool_choice}

        of_a_sample = {
            "output": self._structure.type if self._structure else pa.string(),
            "reasoning": pa.string(),
            "tool_calls": self._tool_calls.type if self._tool_calls else pa.null(),
            "logprobs": _LOGPROBS,
        }
        types = {name: pa.list_(one) if self._gives_list else one for name, one in of_a_sample.items()}
        self._set_fields(types["output"], types | dict.fromkeys(TOKEN_DETAILS, pa.int64()))

    @classmethod
    def more_fields(cls, settings: ModeSettings) -> list[str]:
        wanted = {
            "reasoning": settings.reasoning,
            "tool_calls": bool(settings.requests.tools),
            "logprobs": settings.requests.sampling.logprobs is not None,
            **dict.fromkeys(TOKEN_DETAILS, settings.token_details),
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @classmethod
    def tokens_per_sample(cls, requests: RequestSettings) -> int:
        return requests.sampling.token_limit

    @property
    def wanted(self) -> Wanted:
        sampling = self.settings.requests.sampling
        return Wanted(self.max_tokens, texts=0 if sampling.ignore_eos else sampling.n)

    def read(self, payload: bytes, *, is_cut_off: bool = False) -> tuple[Any, ...]:
        answers, rest = read_texts(payload)
        if not self.settings.reasoning and "reasoning" in rest:
            self.observed.counts["unshown reasoning"] += 1
        if self._more:
            return self._read_all(answers, rest, is_cut_off)
        if self._structure:
            answers = [self._structure.parse(text, is_cut_off=is_cut_off) for text in answers]
        return (answers if self._gives_list else answers[0],)

    def read_plain(self, payloads: list[bytes]) -> list[pa.Array] | None:
        if self._more or self._structure or self._gives_list:
            return None
        texts = read_single_texts(payloads)
        return None if texts is None else [pa.array(texts, pa.string())]

    def read_cut_off(self, payload: bytes) -> tuple[Any, ...]:
        return self.read(payload, is_cut_off=True)

    def token_details(self, payload: bytes) -> dict[str, Any]:
        return read_texts(payload)[1] if payload.endswith(b"}]") else {}

    def answer_warnings(self) -> list[str]:
        if not (unshown := self.observed.counts["unshown reasoning"]):
            return []
        return [
            f"{count(unshown, 'answer')} in {self.settings.output_column} came with reasoning, "
            "which is stored but in no column. To add one, set reasoning to true: nothing is asked again."
        ]

    def _read_all(self, texts: list[str], rest: dict[str, Any], is_cut_off: bool) -> tuple[Any, ...]:
        absent = [None] * len(texts)
        parts = (rest.get(name, absent) for name in ("reasoning", "tool_calls", "logprobs"))
        samples = [self._read_sample(*sample, is_cut_off=is_cut_off) for sample in zip(texts, *parts, strict=True)]
        values = {name: [one[name] for one in samples] for name in samples[0]} if self._gives_list else samples[0]
        return tuple(rest.get(name) if name in TOKEN_DETAILS else values[name] for name in ("output", *self._more))

    def _read_sample(
        self, text: str, reasoning: str | None, calls: list[Any] | None, logprobs: list[Any] | None, *, is_cut_off: bool
    ) -> dict[str, Any]:
        if self.settings.reasoning and not reasoning:
            reasoning, answer = split_reasoning(text, expects_json=self._structure is not None)
            if answer is None or (reasoning and not answer and not calls):
                raise self._only_reasoning(is_cut_off)
            if is_cut_off and answer == text:  # A chat template may have written the opening tag.
                cause = "no reasoning ended before sampling.max_tokens, so the text may be all reasoning"
                raise RowError("cut off", f"{cause}. Raise it, or remove reasoning if the model has none")
            text = answer
        output: Any = text
        if self._tool_calls and not calls and self.settings.requests.tool_choice != "auto":
            raise self._no_call(text, is_cut_off)
        if calls and not text.strip():
            output = None
        elif self._structure:
            output = self._structure.parse(text, is_cut_off=is_cut_off)
        return {
            "output": output,
            "reasoning": reasoning,
            "tool_calls": self._tool_calls.read(calls or []) if self._tool_calls else None,
            "logprobs": [_token(*token) for token in logprobs or []],
        }

    def _no_call(self, text: str, is_cut_off: bool) -> RowError:
        remedy = "Raise sampling.max_tokens" if is_cut_off else "Check that the server reads this model's calls"
        return RowError(
            "invalid output", f"tool_choice asks for a call, and there is none. {remedy}. The answer was: {text[:500]}"
        )

    def _only_reasoning(self, is_cut_off: bool) -> RowError:
        if is_cut_off:
            limit = self.settings.requests.describe_limit()
            return RowError("cut off", f"the model was still reasoning at {limit}. Raise it")
        return RowError("only reasoning", "the model wrote no answer after its reasoning. Check any stop texts")

    @property
    def summarised_columns(self) -> list[str]:
        return [self.settings.output_column]

    @classmethod
    def logged_request(cls, requests: RequestSettings, request: Request) -> Any:
        sampling = requests.sampling.model_dump(exclude_none=True)
        return super().logged_request(requests, request) | sampling | {"seed": request.seed}

    @classmethod
    def logged_response(cls, answer: Answer) -> Any:
        texts, rest = read_texts(answer.payload)
        return super().logged_response(answer) | {"output": texts} | rest

    def openai_response(self, answer: dict[str, Any]) -> Any:
        def each(name: str) -> list[Any]:
            return (answer[name] if self._gives_list else [answer[name]]) if name in answer else [None] * samples

        samples, messages = self.settings.requests.sampling.n, []
        for output, reasoning, calls in zip(each("output"), each("reasoning"), each("tool_calls"), strict=True):
            is_json = self._structure and not (calls and output is None)
            message: dict[str, Any] = {"content": jsontext.dumps(output).decode() if is_json else output}
            message |= {"reasoning": reasoning} if reasoning else {}
            messages.append(message | ({"tool_calls": list(map(as_openai_call, calls))} if calls else {}))
        completion = self._chat_completion(messages, answer)
        if "logprobs" in answer:
            for choice, tokens in zip(completion["choices"], each("logprobs"), strict=True):
                choice["logprobs"] = {"content": tokens}
        return completion


def _token(token: str, logprob: float | None, top: list[Any]) -> dict[str, Any]:
    others = [{"token": other, "logprob": value} for other, value in top]
    return {"token": token, "logprob": logprob, "top_logprobs": others}
