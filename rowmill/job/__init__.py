"""The one description of a job, shared by the YAML file, the flags, Python and the Prefect UI's form."""

from rowmill.job.job import Job

__all__ = ["Job"]
