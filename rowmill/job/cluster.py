from pydantic import Field

from rowmill.job.section import Section


class Cluster(Section):
    """A Ray cluster to spread the work over."""

    address: str | None = None
    """The cluster's address, or auto. Default: no cluster."""
    replicas: int | None = Field(None, ge=1)
    """The most engine replicas. Default: as many as fit."""
