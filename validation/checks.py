"""The checks as a run meets them. Great Expectations and pandas load only when the job has expectations."""

import atexit
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

import pyarrow as pa

from rowmill.data import Table
from rowmill.job.settings import CheckSettings
from rowmill.validation.budget import check_budget
from rowmill.validation.results import Verdict

# Held while Great Expectations loads or runs: its modules import each other in circles, which two threads can deadlock
# on, and the filter that silences its warnings belongs to the whole process.
_LOCK = threading.Lock()


def preload(settings: CheckSettings) -> None:
    """Starts the seconds-long import of Great Expectations in the background, if the job will need it."""
    if (settings.checks.input or settings.checks.output) and "great_expectations" not in sys.modules:
        thread = threading.Thread(target=_load_quietly, name="rowmill-preload", daemon=True)
        thread.start()
        # An interpreter that ends while a thread is loading an extension module can crash.
        atexit.register(thread.join)


def validate_checks(settings: CheckSettings, output_schema: pa.Schema | None = None) -> None:
    """Raises BadJob for a check that could never run; with the output's schema, also for one that does not fit it."""
    if settings.checks.input or settings.checks.output:
        with _great_expectations():
            from rowmill.validation.runner import vet

            vet(settings, output_schema)


def check_input(settings: CheckSettings, snapshot: Table) -> tuple[Verdict, Table]:
    """The verdict on the rows that are not marked yet, and the snapshot with what `on_invalid: mark` marked."""
    if not settings.checks.input:
        return Verdict(), snapshot
    with _great_expectations():
        from rowmill.validation.runner import judge

        results, snapshot = judge(settings, "input", snapshot)
    return Verdict(results), snapshot


def check_output(settings: CheckSettings, output: Table) -> Verdict:
    """The failure budget, then the output's expectations over all of its rows."""
    budget = check_budget(settings, output)
    if not settings.checks.output:
        return Verdict((budget,))
    with _great_expectations():
        from rowmill.validation.runner import judge

        results, _ = judge(settings, "output", output)
    return Verdict((budget, *results))


@contextmanager
def _great_expectations() -> Iterator[None]:
    with _LOCK:
        _load()
        with warnings.catch_warnings(action="ignore"):
            yield


def _load() -> None:
    os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")
    logger = logging.getLogger("great_expectations")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.CRITICAL)
    import_module("great_expectations")


def _load_quietly() -> None:
    # An import that fails here fails again, and is reported, where it is needed.
    with _LOCK, suppress(Exception):
        _load()
