"""Imports torch and transformers and configures them for a run, and leaves the process as it was."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rowmill._util.imports import load
from rowmill._util.process import environment_defaults, long_import

log = logging.getLogger(__name__)

_LOGGERS = ("transformers", "huggingface_hub", "sentence_transformers")
# scikit-learn and torch write these when they are imported.
_SET_BY_IMPORTS = ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR")

_import_lock = threading.Lock()
_settings_lock = threading.Lock()
_runs = 0
_undo = ExitStack()


def import_runner(reference: str) -> Any:
    """Imports `module:name`, and takes back the variables and warning filters that its libraries add meanwhile."""
    defaults = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch's threads spin for milliseconds between operations, which is ruinous while others need the cores.
        defaults["GOMP_SPINCOUNT"] = "3000"
    with _import_lock, environment_defaults(defaults), long_import():
        unset = [name for name in _SET_BY_IMPORTS if name not in os.environ]
        filters = list(warnings.filters)
        try:
            return load(reference)
        finally:
            for name in unset:
                os.environ.pop(name, None)
            # `catch_warnings` swaps the list itself, which goes wrong when another thread uses it too.
            warnings.filters[:] = filters  # type: ignore[index]


@contextmanager
def configured(threads: int | None) -> Iterator[None]:
    """Quiet libraries, and this many threads for torch. Blocks may overlap: the last one to end undoes it all."""
    import torch

    global _runs
    try:
        with _settings_lock:
            _runs += 1
            if _runs == 1:
                _undo.enter_context(_no_progress_bars())
                for name in _LOGGERS:
                    _undo.enter_context(_redirected_to_debug_log(logging.getLogger(name)))
            if threads:
                _undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
        yield
    finally:
        with _settings_lock:
            _runs -= 1
            if not _runs:
                _undo.close()


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    import transformers
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    had_bars, hub_had_bars = transformers.logging.is_progress_bar_enabled(), not are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()  # This and its opposite switch the hub's bars too.
    try:
        yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
        if hub_had_bars:
            enable_progress_bars()
        else:
            disable_progress_bars()


class _DebugLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.debug("%s: %s", record.name, record.getMessage())


@contextmanager
def _redirected_to_debug_log(logger: logging.Logger) -> Iterator[None]:
    handlers, propagate = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_DebugLogHandler()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
