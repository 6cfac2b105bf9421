"""Records a run and logs its course. However it ends, it leaves a report beside its output."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import asdict
from functools import partial

from rowmill._util.files import Location
from rowmill._util.humanize import printable
from rowmill._util.secrets import redact
from rowmill.errors import InputRefused, OutputRejected, Pending, RowmillError
from rowmill.output.permissions import protect_store, refuse_unwritable
from rowmill.output.publish import write_report
from rowmill.output.targets import Targets
from rowmill.pipeline import events
from rowmill.pipeline.manifest import Status
from rowmill.pipeline.recorder import Recorder, answer_warnings
from rowmill.pipeline.run import Run, explaining_scratch_errors
from rowmill.report.page import REPORT, UNPUBLISHED_REPORT, to_html
from rowmill.report.report_data import ReportData
from rowmill.report.steps import step_line
from rowmill.steps import ModelStep
from rowmill.steps.cascade import CascadeStep

log = logging.getLogger(__name__)


@contextmanager
def reporting(run: Run) -> Iterator[None]:
    """Raises StorageError at once if the output or its report could not be written."""
    targets, old_reports = run.destination.targets, []
    if targets:
        refuse_unwritable_output(targets)
        protect_store(targets, is_named=bool(run.destination.settings.store))
        # Publishing removes the old report, whose permissions the new one is to keep.
        old_reports = [targets.beside(REPORT).as_private_as(targets.beside(REPORT))]
    if not run.has_steps:
        log.info("%s", run.steps[0].describe())
    with events.listening(run.recorder.record), events.listening(partial(_log, run)):
        try:
            with explaining_scratch_errors(run.scratch):
                yield
        except BaseException as error:
            if isinstance(error, Pending):
                error.manifest = run.recorder.manifest.ended("pending").to_dict() | {"pending": str(error)}
            _end(run.recorder, targets, old_reports, error)
            raise
        _end(run.recorder, targets, old_reports, None)


def refuse_unwritable_output(targets: Targets) -> None:
    """Raises StorageError, and leaves nothing behind."""
    refuse_unwritable(targets, targets.beside(REPORT))


def seconds_to_wait(error: BaseException | None) -> float:
    """For a run's paperwork. After a failure its storage may be gone, and after a stop someone is waiting."""
    if error is None:
        return 90
    return 15 if isinstance(error, Exception) else 2


def _log(run: Run, event: events.Event) -> None:
    match event:
        case events.StageStarted("plan" | "transform", str(name)):
            for number, step in enumerate(run.steps, 1):
                if name == (step.models[0] if isinstance(step, ModelStep) else step).name and run.has_steps:
                    log.info("Step %d of %d, %s: %s", number, len(run.steps), step.name, step.describe())
        case events.Planned(plan, step):
            log.info("%s%s", f"{step.name}: " if step.name else "", step.describe_plan(plan))
        case events.PartPlanned(plan, step):
            log.info("%s%s", f"{step.name}: " if step.name else "", step.describe_part(plan))
        case events.StepFinished(step):
            if step.name:
                log.info("%s", step_line(asdict(run.recorder.manifest.steps[-1])))
            of_cascade = step.outcome.warnings if isinstance(step, CascadeStep) else []
            for warning in answer_warnings(event) + of_cascade:
                log.warning("%s", printable(warning))
        case events.Checked(side, verdict) if verdict.passed and verdict.describe():
            log.warning("The %s breaks checks that do not block:\n%s", side, verdict.describe())


def _end(recorder: Recorder, targets: Targets | None, old_reports: list[Location], error: BaseException | None) -> None:
    """Raises nothing: the run's own result must not be hidden by its paperwork."""
    if targets is None:
        return
    try:
        manifest = recorder.manifest.ended(_status(error)).to_dict()
        seen = (recorder.survey, recorder.timelines, recorder.spreads, recorder.warnings)
        report = ReportData(manifest, targets.url, _explain(error), *seen)
        place = targets.beside(UNPUBLISHED_REPORT if error else REPORT).as_private_as(*old_reports)
        events.emit(events.RunEnded(report, _write_report(report, place, targets, seconds_to_wait(error))))
    except Exception as failure:
        log.warning("The report could not be made: %s", redact(str(failure)))


def _write_report(report: ReportData, place: Location, targets: Targets, seconds: float) -> str | None:
    """Returns its URL, if it was written in time."""
    published = report.status == "published"
    described = targets if published else targets.variant("rejected")
    written = threading.Event()

    def write() -> None:
        try:
            if not (report.status in ("published", "rejected") and report.manifest["output"]):
                place.write(to_html(report))
            elif not write_report(to_html(report), place, described, report.manifest):
                log.warning("Another run has replaced %s since this one wrote it.", described)
                return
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
    if isinstance(error, Pending):
        return "pending"
    if isinstance(error, OutputRejected):
        return "rejected"
    return "failed" if isinstance(error, Exception) else "stopped"


def _explain(error: BaseException | None) -> str:
    if not isinstance(error, Exception):
        return ""
    return redact(str(error) if isinstance(error, RowmillError) else f"{type(error).__name__}: {error}")
