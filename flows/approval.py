"""Waits, with the engine stopped, until a person has looked at a sample."""

import uuid
from typing import Any

from prefect import get_run_logger, pause_flow_run
from prefect.settings import get_current_settings

from rowmill.errors import BadJob

_WAIT_SECONDS = 7 * 24 * 3600


def require_ui() -> None:
    if not get_current_settings().api.url:
        raise BadJob("approve_after: nobody could resume the run without a Prefect server. Set PREFECT_API_URL.")


def wait_for_approval(sample: dict[str, Any]) -> None:
    get_run_logger().info(
        "Look at the sample under Artifacts, or in %s. Resume runs every row; Cancel stops here.", sample["report"]
    )
    # Prefect skips a pause whose key it has seen, so a run that was cancelled here would be approved by its Retry.
    pause_flow_run(timeout=_WAIT_SECONDS, poll_interval=3, key=uuid.uuid4().hex)
