"""The Prefect flows."""

import os

from rowmill._util.telemetry import prefect_defaults

# Prefect reads its settings when it is first imported.
os.environ.update(prefect_defaults())

from rowmill.flows.infer import infer_dataset
from rowmill.flows.job_file import infer_job_file

__all__ = ["infer_dataset", "infer_job_file"]
