"""The checks as a run meets them. Great Expectations and pandas load only when the job has expectations."""

import atexit
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

import pyarrow as pa

from rowmill._util.process import long_import
from rowmill.data import Table
from rowmill.job.settings import CheckSettings
from rowmill.validation.budget import check_budget
from rowmill.validation.results import NOT_JUDGED, CheckResult, Verdict

log = logging.getLogger(__name__)

# Held while Great Expectations loads or runs: its modules import each other in circles, which two threads can deadlock
# on, and the filter that silences its warnings belongs to the whole process.
_LOCK = threading.Lock()


def preload(settings: CheckSettings) -> None:
    """Starts the seconds-long import of Great Expectations in the background, if the job will need it."""
    if (settings.checks.input or settings.checks.output) and "great_expectations" not in sys.modules:
        thread = threading.Thread(target=_preload, name="rowmill-preload", daemon=True)
        thread.start()
        # An interpreter that ends while a thread is loading an extension module can crash.
        atexit.register(thread.join)


def validate_checks(settings: CheckSettings, output_schema: pa.Schema | None = None) -> None:
    """Raises BadJob for a check that could never run; with the output's schema, also for one that does not fit it."""
    if settings.checks.input or settings.checks.output:
        with _great_expectations():
            from rowmill.validation.runner import refuse_bad_checks

            refuse_bad_checks(settings, output_schema)


def check_input(settings: CheckSettings, table: Table) -> tuple[Verdict, Table]:
    """The verdict on the rows that are not marked yet, and the table with what `on_invalid: mark` marked."""
    if not settings.checks.input:
        return Verdict(), table
    with _great_expectations():
        from rowmill.validation.runner import run_checks

        results, table = run_checks(settings, "input", table)
    return _verdict("input", results), table


def check_output(settings: CheckSettings, output: Table) -> Verdict:
    """The failure budget, then the output's expectations over all of its rows."""
    budget = check_budget(settings, output)
    if not settings.checks.output:
        return _verdict("output", (budget,))
    with _great_expectations():
        from rowmill.validation.runner import run_checks

        results, _ = run_checks(settings, "output", output)
    return _verdict("output", (budget, *results))


def _verdict(side: str, results: tuple[CheckResult, ...]) -> Verdict:
    """Logs what a sample left open, as a warning if the sample has rows that would count against a check."""
    if left_open := [result for result in results if not result.judged]:
        level = logging.WARNING if any(result.unexpected_count for result in left_open) else logging.INFO
        lines = [f"- {result.subject}: {result.detail.removeprefix(NOT_JUDGED)}" for result in left_open]
        log.log(level, "These %s checks need all rows, so they are not judged on a sample:\n%s", side, "\n".join(lines))
    return Verdict(results)


@contextmanager
def _great_expectations() -> Iterator[None]:
    """Loads Great Expectations, and keeps it silent until the block ends."""
    with _LOCK, _without_its_log():
        _import()
        with warnings.catch_warnings(action="ignore"):
            yield


@contextmanager
def _without_its_log() -> Iterator[None]:
    logger = logging.getLogger("great_expectations")
    level = logger.level
    logger.setLevel(level or logging.CRITICAL)  # A level that the user chose stays.
    try:
        yield
    finally:
        logger.setLevel(level)


def _import() -> None:
    """Undoes what the import does to warnings: it adds filters, and sends every warning to the log."""
    # Not every warning is ignored here, since the caller's thread may be running beside a preload.
    with warnings.catch_warnings(), long_import():
        warnings.filterwarnings("ignore", "IProgress not found")  # From tqdm, in a notebook without ipywidgets.
        showwarning = warnings.showwarning
        import_module("great_expectations")
        if warnings.showwarning is not showwarning:
            logging.captureWarnings(False)


def _preload() -> None:
    # An import that fails here fails again, and is reported, where it is needed.
    with _LOCK, _without_its_log(), suppress(Exception):
        _import()
