"""One thin Prefect task for each stage. They take and return small references, never rows."""

from rowmill.tasks.asking import infer
from rowmill.tasks.finishing import check_output, merge, publish
from rowmill.tasks.preparing import check_input, ingest, plan

__all__ = ["check_input", "check_output", "infer", "ingest", "merge", "plan", "publish"]
