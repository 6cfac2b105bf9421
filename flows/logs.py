"""The run's log in the Prefect UI: Rowmill's own lines, no secret, and no traceback for an expected failure."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rowmill._util.secrets import redact
from rowmill.errors import RowmillError

_FINISHED_WELL = ("Finished in state Completed", "Finished in state Cached")
_runs: set[str] = set()
"""Prefect logs a flow's failure after the flow has returned, so a run stays known here."""


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    logger, handler, run_id = logging.getLogger("rowmill"), APILogHandler(logging.INFO), flow_run.id
    _runs.add(str(run_id))
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_tidy)
    # Other runs may share this process, and their lines this logger.
    handler.addFilter(lambda record: flow_run.id == run_id)
    handler.setFormatter(_Redacting())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def _tidy(record: logging.LogRecord) -> bool:
    if str(getattr(record, "flow_run_id", "")) in _runs:
        message, error = record.getMessage(), record.exc_info[1] if record.exc_info else None
        # Hundreds of chunks would each say so, and the page shows their states anyway.
        if record.name == "prefect.task_runs" and message.startswith(_FINISHED_WELL):
            return False
        if isinstance(error, RowmillError):
            message = message.replace(repr(error), str(error))
        elif error:
            message += "\n" + "".join(traceback.format_exception(error))
        record.msg, record.args, record.exc_info = redact(message), None, None
    return True
