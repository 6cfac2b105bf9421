"""Reads one of a reply's `choices`, in the forms that servers give it. Whether it is an answer is decided elsewhere."""

from itertools import repeat
from typing import Any

from rowmill._util import jsontext
from rowmill.errors import RetryLater
from rowmill.types import Sample, TokenLogprob, ToolCall

# vLLM ends the requests in flight with these when it shuts down or fails, which says nothing about their rows.
_INTERRUPTED = ("abort", "error")


def read_choice(choice: dict[str, Any]) -> Sample:
    """Raises RetryLater if the server was interrupted, and what Python raises on JSON of the wrong shape."""
    reason, message = choice.get("finish_reason"), choice.get("message")
    if reason != "stop":
        reason = _finish_reason(choice)
    if not message:
        text = choice.get("text")
        return Sample(text if type(text) is str else _missing(text, choice), reason, logprobs=_logprobs(choice))
    text, reasoning = message.get("content"), message.get("reasoning") or message.get("reasoning_content")
    refusal, tool_calls = message.get("refusal"), message.get("tool_calls")
    if type(text) is list:
        reasoning = reasoning or _joined(text, "thinking") or _joined(text, "reasoning")
        refusal = refusal or _joined(text, "refusal")
        text = _joined(text, "text") + _joined(text, "output_text")
    return Sample(
        text if type(text) is str else _missing(text, choice),
        reason,
        reasoning if type(reasoning) is str and reasoning.strip() else None,
        _tool_calls(tool_calls) if tool_calls else (),
        _logprobs(choice) if choice.get("logprobs") else (),
        refusal if type(refusal) is str and refusal else None,
    )


def _finish_reason(choice: dict[str, Any]) -> str | None:
    """None only where the server has no such field. A null is how the protocol marks a text that has not ended."""
    if "finish_reason" not in choice:
        return None
    reason = choice["finish_reason"]
    if reason in _INTERRUPTED:
        raise RetryLater("aborted", f"the server ended the answer with finish_reason {reason}; its log may say why")
    if not (reason is None or type(reason) is str):
        raise TypeError(reason)
    return reason or "null"


def _missing(text: Any, choice: dict[str, Any]) -> str:
    """Servers leave the text out, or give null, when there is none. Without a finish reason that is no reply at all."""
    if text is not None or not choice.get("finish_reason"):
        raise TypeError(text)
    return ""


def _joined(parts: list[Any], kind: str) -> str:
    """The text of a content's parts of one kind. Mistral's `thinking` part holds parts of its own."""
    texts = []
    for part in parts:
        if type(part) is str:
            texts.append(part if kind == "text" else "")
        elif part.get("type", "text" if "text" in part else None) == kind:
            inner: Any = part.get(kind) or part.get("text") or part.get("summary") or ""
            texts.append(inner if type(inner) is str else _joined(inner, "text") + _joined(inner, "summary_text"))
    return "".join(texts)


# Servers differ in these two. A form that is not OpenAI's is passed over, since it must not cost the row its text.
def _tool_calls(calls: Any) -> tuple[ToolCall, ...]:
    found = []
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments, id = function.get("arguments") or "{}", call.get("id")
                text = arguments if type(arguments) is str else jsontext.dumps(arguments).decode()
                found.append(ToolCall(None if id is None else str(id), name, text))
    return tuple(found)


def _logprobs(choice: dict[str, Any]) -> tuple[TokenLogprob, ...]:
    match choice.get("logprobs"):
        case {"content": list(entries)} if all(isinstance(entry, dict) for entry in entries):
            return tuple(TokenLogprob(*_token(entry), _top(entry.get("top_logprobs"))) for entry in entries)
        case {"tokens": list(tokens), "token_logprobs": list(logprobs)}:
            tops = choice["logprobs"].get("top_logprobs") or repeat(None)
            return tuple(map(TokenLogprob, map(str, tokens), map(_number, logprobs), map(_top, tops)))
    return ()


def _top(entries: Any) -> tuple[tuple[str, float | None], ...]:
    if isinstance(entries, dict):
        return tuple((token, _number(logprob)) for token, logprob in entries.items())
    return tuple(_token(entry) for entry in entries if isinstance(entry, dict)) if isinstance(entries, list) else ()


def _token(entry: dict[str, Any]) -> tuple[str, float | None]:
    return str(entry.get("token") or ""), _number(entry.get("logprob"))


def _number(value: Any) -> float | None:
    return value if type(value) in (float, int) else None
