"""An optional record of what was asked and answered, one JSON line for each request."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from rowmill._util import jsontext
from rowmill._util.files import Location
from rowmill._util.secrets import HIDDEN, redact
from rowmill.errors import StorageError
from rowmill.job.settings import RequestSettings
from rowmill.modes import mode_class
from rowmill.store import Answer
from rowmill.types import Failure, Request

log = logging.getLogger(__name__)

_PART_BYTES = 64 << 20
_PART_SECONDS = 60
# Narrower than for a job's settings: in a reply's logprobs, `token` is a piece of text.
_CREDENTIAL = re.compile(
    r"([\w-]*[_-])?(api[_-]?key|authorization|password|secret|(access|auth|api|bearer|refresh|hf)[_-]?token)",
    re.IGNORECASE,
)


class PayloadLog:
    """Numbered parts in `<output>.payloads/`. Headers, which carry the credentials, never reach it."""

    def __init__(self, folder: Location, sides: str, requests: RequestSettings, step: str | None = None) -> None:
        """`sides` is the job's `payload_log`."""
        self._folder = folder
        self._sides = sides
        self._step = step
        self._requests = requests
        self._mode = mode_class(requests.kind)
        self._name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}"
        self._lines: list[bytes] = []
        self._size = self._parts = 0
        self._begun = time.monotonic()
        self._writing: threading.Thread | None = None

    def add(self, request: Request, outcome: Answer | Failure, seconds: float, attempts: int) -> None:
        """`seconds` is the time of the last attempt."""
        line: dict[str, Any] = {
            "id": request.key.hex(),
            "sent_at": datetime.fromtimestamp(time.time() - seconds, UTC).isoformat(),
            "seconds": round(seconds, 6),
            "attempts": attempts,
            "error": str(outcome) if isinstance(outcome, Failure) else None,
        }
        if self._step:
            line["step"] = self._step
        if self._sides != "responses":
            line |= {"route": request.route} if request.route else {}
            line["request"] = self._mode.logged_request(self._requests, request)
        if self._sides != "requests":
            line["response"] = None if isinstance(outcome, Failure) else self._mode.logged_response(outcome)
        self._lines.append(jsontext.dumps(_without_credentials(line)) + b"\n")
        self._size += len(self._lines[-1])
        if self._size > _PART_BYTES or time.monotonic() - self._begun > _PART_SECONDS:
            self._writing = threading.Thread(target=self._take_part())
            self._writing.start()

    def close(self) -> None:
        self._take_part()()

    def _take_part(self) -> Callable[[], None]:
        if self._writing:
            self._writing.join()
        file, content = self._folder / f"{self._name}-{self._parts:05d}.jsonl", b"".join(self._lines)
        self._lines, self._size, self._parts, self._begun = [], 0, self._parts + 1, time.monotonic()

        def write() -> None:
            try:
                if content:
                    file.write(content)
            except StorageError as error:
                log.warning("A part of the payload log is lost: %s", error)

        return write


def _without_credentials(value: Any) -> Any:
    """Text by text: in a line of JSON, a match could reach past a closing quote."""
    if type(value) is str:
        return redact(value)
    if type(value) is dict:
        return {
            name: HIDDEN if type(inner) is str and _CREDENTIAL.fullmatch(name) else _without_credentials(inner)
            for name, inner in value.items()
        }
    if type(value) is list and not set(map(type, value)) <= {int, float}:
        return [_without_credentials(inner) for inner in value]
    return value
