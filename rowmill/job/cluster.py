import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from rowmill.job.section import Section

_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})")


class Cluster(Section):
    """A running Ray cluster to spread the work over."""

    address: str | None = None
    """The head node's host:port, or auto for the cluster that this machine is part of. Default: no cluster."""
    replicas: int | None = Field(default=None, ge=1)
    """The most engine replicas; an autoscaler is asked for this many. Default: as many as fit, as nodes come and go."""
    gpus_per_replica: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Default: for vllm, the product of its tensor, pipeline and data parallel sizes; for transformers, 1 if any."""
    cpus_per_replica: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Default: 1, or all of the smallest node's when vllm or transformers runs on CPUs."""
    replica_resources: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(default_factory=dict)
    """Other Ray resources that each replica takes, such as {"accelerator_type:H100": 0.001}."""
    forward_env: list[str] = Field(default_factory=list)
    """Names of environment variables to pass to the replicas, beside the secrets that the job names and HF_TOKEN."""
    placement_timeout: float = Field(default=1800, gt=0)
    """Seconds to wait while the cluster has room for no replica at all."""

    @field_validator("address")
    @classmethod
    def _only_a_running_cluster(cls, address: str | None) -> str | None:
        if not address or address == "auto":
            return address or None
        if "://" in address:
            raise ValueError(
                "Rowmill runs on a node of the cluster, not through Ray Client or the dashboard. "
                "Start it there, as with `ray job submit`, and set the address to auto."
            )
        if not (match := _HOST_AND_PORT.fullmatch(address)) or not 0 < int(match[2]) < 65536:
            raise ValueError("it takes auto or a running head node's host:port. Start one with `ray start --head`.")
        return address

    @field_validator("forward_env")
    @classmethod
    def _only_names(cls, names: list[str]) -> list[str]:
        if not all(name.isidentifier() for name in names):
            raise ValueError("it takes the names of environment variables, not their values.")
        return names

    @model_validator(mode="after")
    def _only_what_ray_can_reserve(self) -> Self:
        if own := self.replica_resources.keys() & {"CPU", "GPU", "memory", "object_store_memory"}:
            raise ValueError(f"replica_resources cannot hold {min(own)}. Use cpus_per_replica and gpus_per_replica.")
        amounts = {"gpus_per_replica": self.gpus_per_replica, "cpus_per_replica": self.cpus_per_replica}
        for name, amount in (amounts | self.replica_resources).items():
            if amount and amount > 1 and amount % 1:
                raise ValueError(f"{name} is {amount:g}, but Ray takes a fraction only below 1. Round it.")
        return self
