"""The Prefect flows."""

from importlib import import_module
from typing import TYPE_CHECKING

from rowmill._util.process import environment_defaults
from rowmill._util.telemetry import USAGE_REPORTING_OFF

__all__ = ["infer_dataset", "infer_job_file"]

# What Prefect's embedded server needs, to start on a slow machine and to keep its task history.
_EMBEDDED_SERVER = {
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    # Prefect rounds this down to whole seconds, and at 0 its recorder takes a whole core.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}
PREFECT_DEFAULTS = USAGE_REPORTING_OFF | _EMBEDDED_SERVER

# Prefect reads its settings once, when it is first imported.
with environment_defaults(PREFECT_DEFAULTS):
    import_module("prefect.context")

if TYPE_CHECKING:
    from rowmill.flows.infer import infer_dataset
    from rowmill.flows.job_file import infer_job_file
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that the command can start the embedded server before these slow imports.
        modules = {"infer_dataset": "infer", "infer_job_file": "job_file"}
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{modules[name]}"), name)
