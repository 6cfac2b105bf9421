"""The Prefect flows."""

import os

from rowmill.quiet import prefect_defaults

# Prefect reads its settings when it is first imported.
os.environ.update(prefect_defaults())

from rowmill.flows.infer import infer_dataset

__all__ = ["infer_dataset"]
