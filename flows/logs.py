"""The run's log in the Prefect UI: Rowmill's own lines, no secret, and no traceback for an expected failure."""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rowmill._util.secrets import hidden_values, hiding, redact
from rowmill.errors import RowmillError

_FINISHED_WELL = ("Finished in state Completed", "Finished in state Cached")
_lowered = threading.Event()
_runs: dict[str, frozenset[str]] = {}
"""Prefect logs a flow's failure after the flow has returned, so each run stays here, a failed one with its secrets."""


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    logger, handler, run_id = logging.getLogger("rowmill"), APILogHandler(logging.INFO), flow_run.id
    _runs[str(run_id)] = frozenset()
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_tidy)
    # Other runs may share this process, and their lines this logger.
    handler.addFilter(lambda record: flow_run.id == run_id)
    handler.setFormatter(_Redacting())
    with _info_lines(logger), hiding():
        logger.addHandler(handler)
        try:
            yield
        except BaseException:
            _runs[str(run_id)] = hidden_values()
            raise
        finally:
            logger.removeHandler(handler)


@contextmanager
def _info_lines(logger: logging.Logger) -> Iterator[None]:
    """Lowers the level of a logger whose user has set none, until the last run that logs to Prefect has ended."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        _lowered.set()
    try:
        yield
    finally:
        if _lowered.is_set() and not any(isinstance(handler, APILogHandler) for handler in logger.handlers):
            logger.setLevel(logging.NOTSET)
            _lowered.clear()


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def _tidy(record: logging.LogRecord) -> bool:
    secrets = _runs.get(str(getattr(record, "flow_run_id", "")))
    if secrets is not None:
        message, error = record.getMessage(), record.exc_info[1] if record.exc_info else None
        # Hundreds of chunks would each say so, and the page shows their states anyway.
        if record.name == "prefect.task_runs" and message.startswith(_FINISHED_WELL):
            return False
        if isinstance(error, RowmillError):
            message = message.replace(repr(error), str(error))
        elif error:
            message += "\n" + "".join(traceback.format_exception(error))
        record.msg, record.args, record.exc_info = redact(message, also=secrets), None, None
    return True
