"""The Prefect event that announces a run's verdict, for automations to act on."""

from prefect.events import emit_event

from rowmill.output.targets import Targets
from rowmill.pipeline.events import RunEnded

_SUBJECTS = {"published": "output", "refused": "input", "rejected": "output"}


def announce(ended: RunEnded, targets: Targets, key: str) -> None:
    """A run that failed or was stopped has no verdict: its flow run's own state says so."""
    report = ended.report
    if report.status not in _SUBJECTS:
        return
    # An automation that chains on an output must not fire for a trial of it.
    subject = _SUBJECTS[report.status] if report.manifest["limit"] is None else "sample"
    emit_event(
        event=f"rowmill.{subject}.{report.status}",
        resource={
            "prefect.resource.id": f"rowmill.output.{key}",
            "prefect.resource.name": report.title,
            "rowmill.output": report.output,
        },
        payload={
            "input": report.facts["Input"],
            "output": report.output,
            "manifest": targets.manifest.url if report.status == "published" else None,
            "report": ended.report_url,
            "rows": report.manifest.get("rows"),
            "error": report.error[:2000].encode(errors="replace").decode() or None,
        },
    )
