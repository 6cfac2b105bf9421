"""Finds the generated texts in a raw request's reply, so that they are judged like any others.

A raw reply is kept whole, so a sample without text still answers if it holds something else, such as a tool call.
Such a sample gets a placeholder for its text. A form that is not known here has no samples, and so is an answer.
"""

from contextlib import suppress
from typing import Any

from rowmill.engines.openai.codecs.samples import read_choice
from rowmill.types import Sample

_OTHER_CONTENT = "(not text)"
_IN_A_MESSAGE = ("tool_calls", "function_call", "audio", "images")
_IN_A_CHOICE = ("logprobs", "token_ids", "prompt_logprobs")
_TEXT_PARTS = ("text", "thinking", "redacted_thinking", "reasoning", "refusal")


def raw_samples(reply: dict[str, Any]) -> list[Sample]:
    """Raises RetryLater if the server was interrupted."""
    samples = []
    choices = reply.get("choices")
    for choice in choices if type(choices) is list else ():
        try:
            samples.append(_of_choice(choice, reply))
        except (TypeError, AttributeError):
            continue
    if not choices:
        with suppress(LookupError, TypeError, AttributeError):
            if reply.get("object") == "response":
                samples.append(_of_response(reply))
            elif reply.get("type") == "message":
                samples.append(_of_message(reply))
    return samples


def _of_choice(choice: dict[str, Any], reply: dict[str, Any]) -> Sample:
    sample = read_choice(choice | {"logprobs": None} if choice.get("logprobs") else choice)  # They can be many.
    if sample.text.strip():
        return sample
    message = choice.get("message") or {}
    parts = message["content"] if type(message.get("content")) is list else ()
    has_more = any(map(message.get, _IN_A_MESSAGE)) or any(part.get("type") not in _TEXT_PARTS for part in parts)
    # A job that scores text reads log probabilities, and has no use for the one token that comes with them.
    scores = not sample.reasoning and (any(map(choice.get, _IN_A_CHOICE)) or reply.get("prompt_logprobs"))
    return sample._replace(text=_OTHER_CONTENT) if has_more or scores else sample


def _of_response(reply: dict[str, Any]) -> Sample:
    """OpenAI's /v1/responses."""
    reason = (reply.get("incomplete_details") or {}).get("reason") or reply["status"]
    if reply.get("background") and reason in ("queued", "in_progress"):
        return Sample(_OTHER_CONTENT, None)  # The request asked for this receipt.
    kinds = {item["type"] for item in reply["output"]}
    if reason in ("max_output_tokens", "incomplete"):
        reason = "length"
    return _of_kinds(kinds, {"reasoning"}, reason)


def _of_message(reply: dict[str, Any]) -> Sample:
    """Anthropic's /v1/messages."""
    reason = {"pause_turn": "stop", "model_context_window_exceeded": "length"}.get(reply["stop_reason"])
    kinds = {part["type"] for part in reply["content"] if part.get("text") != ""}
    return _of_kinds(kinds, {"thinking", "redacted_thinking"}, reason or reply["stop_reason"])


def _of_kinds(kinds: set[str], reasoning: set[str], reason: Any) -> Sample:
    return Sample(
        text=_OTHER_CONTENT if kinds - reasoning else "",
        finish_reason=str(reason or "null"),
        reasoning=_OTHER_CONTENT if kinds & reasoning else None,
    )
