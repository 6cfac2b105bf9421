"""What a run takes from Prefect's record of it: its date, and what its earlier attempts did."""

from datetime import date, datetime, time
from zoneinfo import ZoneInfo

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext

_FRESH_BEGUN = "rowmill.fresh-begun"


def scheduled_time(context: FlowRunContext, day: date | None) -> datetime:
    """When the run was first due, in its schedule's time zone, or else this machine's. A retry keeps it."""
    if day:
        return datetime.combine(day, time()).astimezone()
    run = context.flow_run
    assert run is not None
    due = run.expected_start_time or datetime.now()
    schedules = get_client(sync_client=True).read_deployment(run.deployment_id).schedules if run.deployment_id else []
    own = [schedule for schedule in schedules if run.created_by and schedule.id == run.created_by.id]
    zones = [ZoneInfo(getattr(entry.schedule, "timezone", None) or "UTC") for entry in own or schedules]
    return datetime.fromtimestamp(due.timestamp()).astimezone(next(iter(zones), None))


def fresh_has_begun(context: FlowRunContext) -> bool:
    """Whether this flow run has already set the old answers aside, before a retry or an approval."""
    return context.flow_run is not None and _FRESH_BEGUN in context.flow_run.labels


def note_fresh_begun(context: FlowRunContext) -> None:
    assert context.flow_run is not None
    context.flow_run.labels[_FRESH_BEGUN] = True
    context.client.update_flow_run_labels(context.flow_run.id, {_FRESH_BEGUN: True})
