"""However a run ends, it leaves a report, a summary in the UI and, for a verdict, an event."""

import logging

from prefect.events import emit_event

from rowmill._util.humanize import count
from rowmill._util.secrets import redact
from rowmill.errors import InputRefused, OutputRejected, RowmillError
from rowmill.flows.run_page import RunPage
from rowmill.pipeline.manifest import Record
from rowmill.pipeline.run import Run
from rowmill.report import REPORT, UNPUBLISHED_REPORT, ReportData, to_html, to_markdown

log = logging.getLogger(__name__)

_SUBJECTS = {"published": "output", "refused": "input", "rejected": "output"}


def announce(run: Run, page: RunPage, error: BaseException | None) -> None:
    """Raises nothing: the run's own result must not be hidden by its paperwork."""
    try:
        _announce(run, page, error)
    except Exception as failure:
        log.warning("The report could not be made: %s", redact(str(failure)))


def _announce(run: Run, page: RunPage, error: BaseException | None) -> None:
    status, targets, record = _status(error), run.targets, Record(run)
    output, place = targets.output.url, targets.beside(UNPUBLISHED_REPORT if error else REPORT)
    account = ReportData(record.read() | record.manifest(status), output, _explain(error))
    written: list[str] = []

    def write_report() -> None:
        place.write(to_html(account))
        written.append(place.url)
        if error:
            log.info("Report: %s", place)
        else:
            targets.beside(UNPUBLISHED_REPORT).delete()

    def add_summary() -> None:
        rows = account.record.get("rows")
        description = f"{account.headline}: {count(rows['total'], 'row')}" if rows else account.headline
        page.add_summary(description, to_markdown(account, next(iter(written), None)))

    page.later("The report", write_report)
    if status in _SUBJECTS:
        page.later("The run's event", lambda: _emit(run, page.key, account, next(iter(written), None)))
    page.later("The run's summary", add_summary)


def _emit(run: Run, key: str, account: ReportData, report: str | None) -> None:
    # An automation that chains on an output must not fire for a trial of it.
    subject = _SUBJECTS[account.status] if run.limit is None else "sample"
    published = account.status == "published"
    emit_event(
        event=f"rowmill.{subject}.{account.status}",
        resource={
            "prefect.resource.id": f"rowmill.output.{key}",
            "prefect.resource.name": account.title,
            "rowmill.output": account.output,
        },
        payload={
            "input": account.facts["Input"],
            "output": account.output,
            "manifest": run.targets.manifest.url if published else None,
            "report": report,
            "rows": account.record.get("rows"),
            "error": account.error[:2000].encode(errors="replace").decode() or None,
        },
    )


def _status(error: BaseException | None) -> str:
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
