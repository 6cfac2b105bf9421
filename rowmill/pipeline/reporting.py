"""Records a run and logs its course. However it ends, it leaves a report beside its output."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context

from rowmill._util.secrets import redact
from rowmill.errors import InputRefused, OutputRejected, RowmillError
from rowmill.output.targets import Targets
from rowmill.pipeline import events
from rowmill.pipeline.manifest import Recorder, Status
from rowmill.pipeline.run import Run, explaining_scratch_errors
from rowmill.report.page import REPORT, UNPUBLISHED_REPORT, to_html
from rowmill.report.report_data import ReportData

log = logging.getLogger(__name__)


@contextmanager
def reporting(run: Run) -> Iterator[None]:
    log.info("%s", run.step.describe())
    with events.listening(run.recorder.record), events.listening(_log):
        try:
            with explaining_scratch_errors(run.scratch):
                yield
        except BaseException as error:
            _end(run.recorder, run.destination.targets, error)
            raise
        _end(run.recorder, run.destination.targets, None)


def seconds_to_wait(error: BaseException | None) -> float:
    """For a run's paperwork. After a failure its storage may be gone, and after a stop someone is waiting."""
    if error is None:
        return 90
    return 15 if isinstance(error, Exception) else 2


def _log(event: events.Event) -> None:
    match event:
        case events.Planned(plan):
            log.info("%s", plan.describe())
        case events.Checked(side, verdict) if verdict.passed and verdict.describe():
            log.warning("The %s breaks checks that do not block:\n%s", side, verdict.describe())


def _end(recorder: Recorder, targets: Targets | None, error: BaseException | None) -> None:
    """Raises nothing: the run's own result must not be hidden by its paperwork."""
    if targets is None:
        return
    try:
        manifest = recorder.manifest.ended(_status(error)).to_dict()
        report = ReportData(manifest, targets.output.url, _explain(error), recorder.survey, recorder.timeline)
        events.emit(events.RunEnded(report, _write_report(report, targets, seconds_to_wait(error))))
    except Exception as failure:
        log.warning("The report could not be made: %s", redact(str(failure)))


def _write_report(report: ReportData, targets: Targets, seconds: float) -> str | None:
    """Returns its URL, if it was written in time."""
    published = report.status == "published"
    place = targets.beside(REPORT if published else UNPUBLISHED_REPORT)
    written = threading.Event()

    def write() -> None:
        try:
            place.write(to_html(report))
            written.set()
            if published:
                targets.beside(UNPUBLISHED_REPORT).delete()
            else:
                log.info("Report: %s", place)
        except Exception as error:
            log.warning("The report could not be saved: %s", redact(str(error)))
            log.debug("It failed here.", exc_info=True)

    thread = threading.Thread(target=copy_context().run, args=(write,), name="rowmill-report", daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        log.warning("Gave up waiting for the report after %g s.", seconds)
    return place.url if written.is_set() else None


def _status(error: BaseException | None) -> Status:
    if error is None:
        return "published"
    if isinstance(error, InputRefused):
        return "refused"
    if isinstance(error, OutputRejected):
        return "rejected"
    return "failed" if isinstance(error, Exception) else "stopped"


def _explain(error: BaseException | None) -> str:
    if not isinstance(error, Exception):
        return ""
    return redact(str(error) if isinstance(error, RowmillError) else f"{type(error).__name__}: {error}")
