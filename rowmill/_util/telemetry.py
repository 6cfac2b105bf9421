"""The variables that turn off the usage reporting of the libraries that Rowmill starts. A user's own values win."""

import os

USAGE_REPORTING_OFF = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "GX_ANALYTICS_ENABLED": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def usage_reporting_off() -> dict[str, str]:
    """The variables to add to an environment."""
    return {name: value for name, value in USAGE_REPORTING_OFF.items() if name not in os.environ}
