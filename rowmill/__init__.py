"""Run a model over every row of a dataset. The flow is `rowmill.flows.infer_dataset`."""

from rowmill.errors import BadJob, InputRefused, OutputRejected, RowmillError
from rowmill.job import Job

__all__ = ["BadJob", "InputRefused", "Job", "OutputRejected", "RowmillError"]
