"""Counts task runs, so that an embedded server is stopped only when it has recorded them all."""

from collections import Counter
from uuid import UUID

from prefect.runtime import flow_run

begun: Counter[UUID] = Counter()
"""By flow run."""


def count_task_run() -> None:
    if flow_run.id:
        begun[UUID(flow_run.id)] += 1
