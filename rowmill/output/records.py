"""The built-in formatters. Each takes the mode and the job's `formatter_options`, and returns the function."""

import re
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import Any

from rowmill._util import jsontext
from rowmill._util.secrets import redact
from rowmill.errors import BadJob, InputRefused
from rowmill.modes import Mode

Record = dict[str, Any]
Formatter = Callable[[Record, Record], Record]
"""From the row, and the added columns as `output`, `error`, `finish_reason` and so on, to one record."""

_HTTP_ERROR = re.compile(r"HTTP (\d{3}): (.*)", re.DOTALL)
_OWN_REFUSALS = ("invalid", "empty", "too long")


def request_response(mode: Mode) -> Formatter:
    response = _response_of(mode)

    def record(row: Record, answer: Record) -> Record:
        if answer["error"] is None:
            return {"request": row, "response": response(answer)}
        return {"request": row, "error": answer["error"]}

    return record


def openai_batch(mode: Mode) -> Formatter:
    """Lines as `vllm run-batch` writes them. Their ids come from `custom_id`, so a rerun gives the same bytes."""
    body_of = {"generate": _completion_of, "embed": _embedding_of}.get(mode.job.mode, _response_of)(mode)
    numbers = count(1)

    def record(row: Record, answer: Record) -> Record:
        number, custom_id = next(numbers), row.get("custom_id")
        custom_id = f"row-{number}" if custom_id is None else custom_id
        digest = sha256(str(custom_id).encode(errors="replace")).hexdigest()[:32]
        status, error = (200, None) if answer["error"] is None else _batch_error(answer["error"])
        body = None if error else body_of(answer)
        response = {"status_code": status, "request_id": f"req_{digest}", "body": body} if status else None
        return {"id": f"batch_req_{digest}", "custom_id": custom_id, "response": response, "error": error}

    return record


def infer_py(
    mode: Mode, completed_column: str = "inference_completed", logits_column: str = "output_logits"
) -> Formatter:
    """The row with its answers as a list and whether it has any, as the research script `infer.py` writes it."""
    name, classifies = mode.job.output_column, mode.job.mode == "classify"
    added = [name, *([logits_column] if classifies else []), completed_column, f"{name}_error"]
    if len(set(added)) < len(added):
        raise BadJob(f"Two of the added columns have one name: {', '.join(added)}. Rename one.")
    for taken in set(added) & set(mode.schema.names):
        raise InputRefused(f"{redact(mode.job.input)}: it already has a column {taken}. Give the added one a new name.")

    def record(row: Record, answer: Record) -> Record:
        output, error = answer["output"], answer["error"]
        outputs = [] if error is not None else output if isinstance(output, list) else [output]
        values = [outputs, *([answer["logits"]] if classifies else []), error is None, error]
        return row | dict(zip(added, values, strict=True))

    return record


def _response_of(mode: Mode) -> Callable[[Record], Any]:
    if mode.job.mode == "raw":
        return lambda answer: answer["output"]
    return lambda answer: {name: value for name, value in answer.items() if name != "error" and value is not None}


def _completion_of(mode: Mode) -> Callable[[Record], Record]:
    job = mode.job

    def body(answer: Record) -> Record:
        outputs = answer["output"] if job.sampling.n > 1 else [answer["output"]]
        texts = outputs if job.output_schema is None else [jsontext.dumps(value).decode() for value in outputs]
        reason = answer["finish_reason"]
        choices = [
            {"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
            for index, text in enumerate(texts)
        ]
        return {"object": "chat.completion", "model": job.model, "choices": choices, "usage": _usage(answer)}

    return body


def _embedding_of(mode: Mode) -> Callable[[Record], Record]:
    def body(answer: Record) -> Record:
        data = [{"object": "embedding", "index": 0, "embedding": answer["output"]}]
        return {"object": "list", "model": mode.job.model, "data": data, "usage": _usage(answer)}

    return body


def _usage(answer: Record) -> Record:
    counts = {name: answer[name] for name in ("prompt_tokens", "completion_tokens") if answer[name] is not None}
    return counts | {"total_tokens": sum(counts.values())} if counts else {}


def _batch_error(message: str) -> tuple[int | None, Record]:
    """No status where no server replied, unless the fault is the line's own."""
    found = _HTTP_ERROR.match(message)
    if found is None:
        status = 400 if message.startswith(_OWN_REFUSALS) else None
    else:
        status = int(found[1]) if found[1] >= "400" else 502  # An error in a 200 must not pass for an answer.
        with suppress(ValueError):
            if isinstance(reply := jsontext.loads(found[2]), dict) and isinstance(reply.get("error"), dict):
                return status, reply
    kind = "BadRequestError" if status and 400 <= status < 500 else "InternalServerError"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": status}}
