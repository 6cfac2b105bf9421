"""The built-in formatters. Each takes the mode and the job's `formatter_options`, and returns the function."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import Any

from rowmill._util import jsontext
from rowmill.errors import BadJob, InputRefused
from rowmill.modes import Mode
from rowmill.types import EMPTY, INVALID_INPUT, TOO_LONG, Failure

Record = dict[str, Any]
Formatter = Callable[[Record, Record, Failure | None], Record]
"""From the row, the added columns as `output`, `error`, `finish_reason` and so on, and its failure, to one record."""

_ROWS_OWN_FAULTS = (INVALID_INPUT, "invalid output", EMPTY.kind, "empty prompt", TOO_LONG)


def request_response(mode: Mode) -> Formatter:
    def record(row: Record, answer: Record, failure: Failure | None) -> Record:
        if failure:
            return {"request": row, "error": str(failure)}
        return {"request": row, "response": mode.response(answer)}

    return record


def openai_batch(mode: Mode) -> Formatter:
    """Lines as `vllm run-batch` writes them. Their ids come from `custom_id`, so a rerun gives the same bytes."""
    numbers = count(1)

    def record(row: Record, answer: Record, failure: Failure | None) -> Record:
        number, custom_id = next(numbers), row.get("custom_id")
        custom_id = f"row-{number}" if custom_id is None else custom_id
        digest = sha256(str(custom_id).encode(errors="replace")).hexdigest()[:32]
        status, error = _batch_error(failure) if failure else (200, None)
        body = None if failure else mode.openai_response(answer)
        response = {"status_code": status, "request_id": f"req_{digest}", "body": body} if status else None
        return {"id": f"batch_req_{digest}", "custom_id": custom_id, "response": response, "error": error}

    return record


def infer_py(
    mode: Mode, completed_column: str = "inference_completed", logits_column: str = "output_logits"
) -> Formatter:
    """The row with its answers as a list and whether it has any, as the research script `infer.py` writes it."""
    name = mode.settings.output_column
    has_logits = any(field.name == f"{name}_logits" for field in mode.fields)
    added = [name, *([logits_column] if has_logits else []), completed_column, f"{name}_error"]
    if len(set(added)) < len(added):
        raise BadJob(f"Two of the added columns have one name: {', '.join(added)}. Rename one.")
    if taken := set(added) & set(mode.schema.names):
        remedy = "Give the added one a new name."
        raise InputRefused(f"{mode.settings.input.name}: it already has a column {min(taken)}. {remedy}")

    def record(row: Record, answer: Record, failure: Failure | None) -> Record:
        outputs = answer["output"] if isinstance(answer["output"], list) else [answer["output"]]
        logits = [answer["logits"]] if has_logits else []
        values = [[] if failure else outputs, *logits, failure is None, answer["error"]]
        return row | dict(zip(added, values, strict=True))

    return record


def _batch_error(failure: Failure) -> tuple[int | None, Record]:
    """No status where no server replied, unless the fault is the line's own."""
    status = failure.status
    if failure.kind in _ROWS_OWN_FAULTS:
        status = 400
    elif status is not None:
        status = status if status >= 400 else 502  # An error in a 200 must not pass for an answer.
        with suppress(ValueError):  # For a raw request, the detail is the server's whole reply.
            if isinstance(reply := jsontext.loads(failure.detail), dict) and isinstance(reply.get("error"), dict):
                return status, reply
    kind = "BadRequestError" if status and 400 <= status < 500 else "InternalServerError"
    return status, {"error": {"message": str(failure), "type": kind, "param": None, "code": status}}
