"""Run a model over every row of a dataset. The flow is `rowmill.flows.infer_dataset`."""

from typing import TYPE_CHECKING

from rowmill.errors import BadJob, InputRefused, OutputRejected, RowmillError

__all__ = ["BadJob", "InputRefused", "Job", "OutputRejected", "RowmillError"]

if TYPE_CHECKING:
    from rowmill.job import Job
else:

    def __getattr__(name: str) -> type:
        # Importing pydantic and building the job's classes would be most of the time of `rowmill --help`.
        if name != "Job":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rowmill.job import Job

        return Job
