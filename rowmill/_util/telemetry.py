"""Turns off the usage reporting of the libraries that Rowmill starts, unless the user has set it."""

import os

_OFF = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "GX_ANALYTICS_ENABLED": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def usage_reporting_off() -> dict[str, str]:
    """The variables to add to an environment."""
    return {name: value for name, value in _OFF.items() if name not in os.environ}


def prefect_defaults() -> dict[str, str]:
    """The same, with what Prefect's embedded server needs to start on a slow machine and to keep its task history."""
    embedded = {
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
        # Prefect rounds this down to whole seconds, and at 0 its recorder takes a whole core.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    }
    return usage_reporting_off() | {name: value for name, value in embedded.items() if name not in os.environ}
