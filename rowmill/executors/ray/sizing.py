"""What one replica takes of a cluster, and how many of them fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rowmill._util.secrets import reveal
from rowmill.engines import engine_class
from rowmill.engines.vllm.launch import spanning_option
from rowmill.errors import BadJob, require
from rowmill.job.cluster import Cluster

Resources = Mapping[str, float]

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def check_cluster(cluster: Cluster, engine: str, options: Mapping[str, Any]) -> None:
    """Raises BadJob for all that can be told without connecting."""
    if not cluster.address:
        return
    require("cluster.address", "ray", "ray")
    for name in cluster.forward_env:
        reveal(f"env:{name}")
    if engine != "vllm":
        return
    if spanning := spanning_option(options):
        raise BadJob(
            "cluster.address: a replica lives on one node, but engine_options spreads vLLM over several. "
            f"Remove {spanning}, or remove the address and let vLLM span the nodes."
        )
    gpus = _vllm_gpus(options)
    if cluster.gpus_per_replica and math.ceil(cluster.gpus_per_replica) < gpus:
        raise BadJob(
            f"cluster.gpus_per_replica is {cluster.gpus_per_replica:g}, but the parallel sizes in engine_options "
            f"take {gpus}. Remove it, or lower them."
        )


@dataclass(frozen=True)
class ReplicaSize:
    resources: Resources
    one_a_node: bool
    """It only calls a server, so more on one node would add load and no capacity."""

    @classmethod
    def of(cls, cluster: Cluster, engine: str, options: Mapping[str, Any], nodes: Sequence[Resources]) -> "ReplicaSize":
        computes = engine_class(engine).loads_weights
        gpus, cpus = cluster.gpus_per_replica, cluster.cpus_per_replica
        if engine == "python":  # Only its author knows what a function needs.
            gpus, cpus = gpus or 0, 1 if cpus is None else cpus
        if gpus is None:
            gpus = _default_gpus(engine, options, nodes) if computes else 0
        if cpus is None:
            # A model on CPUs gets as many threads as its actor has CPUs.
            sizes = [node["CPU"] for node in nodes if node.get("CPU") and cluster.replica_resources.keys() <= set(node)]
            cpus = min(sizes, default=1) if computes and not gpus else 1
        resources = {name: amount for name, amount in (("GPU", gpus), ("CPU", cpus)) if amount}
        return cls(resources | cluster.replica_resources, not computes and cluster.cpus_per_replica is None)

    def fit(self, node: Resources) -> int:
        """How many replicas a node holds when nothing else runs on it."""
        most = min((int(node.get(name, 0) / amount + 1e-9) for name, amount in self.resources.items()), default=1)
        return min(most, 1) if self.one_a_node else most

    def actor_options(self) -> dict[str, Any]:
        others = dict(self.resources)
        return {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0), "resources": others}

    def __str__(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items()) or "no resources"


def _default_gpus(engine: str, options: Mapping[str, Any], nodes: Sequence[Resources]) -> float:
    if engine == "vllm":
        return _vllm_gpus(options)
    device = options.get("device", "auto")
    return int(any(node.get("GPU") for node in nodes) if device == "auto" else device.startswith("cuda"))


def _vllm_gpus(options: Mapping[str, Any]) -> int:
    for name in _PARALLEL_SIZES:
        if not str(options.get(name, 1)).isdigit():
            raise BadJob(f"engine_options.{name}: {options[name]!r} is not a whole number. Give one, such as 2.")
    return math.prod(int(options.get(name, 1)) for name in _PARALLEL_SIZES)
