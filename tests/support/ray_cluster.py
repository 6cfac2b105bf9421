"""A real Ray cluster on this machine that stays on loopback. Start Ray in no other way.

Ray probes cloud metadata addresses even with its usage statistics off, unless it has all of these settings together.
"""

import fcntl
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from support import slotted_vllm
from support.loopback import SETTINGS

# A killed node is known to be dead after 3 s. One that is only slow still has the usual 10 s for each check.
_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 3,
}


class LocalCluster:
    def __init__(self, nodes, home):
        self._nodes = nodes
        self.home = home
        self.workers = {}
        """The live nodes beside the head, by name."""
        self._start("head", cpus=0, gpus=0, resources={}, _system_config=_HEALTH_CHECKS)

    @property
    def address(self):
        return self._nodes.address

    def add_node(self, name, cpus=2, gpus=2, resources=None, env=None):
        """Its GPUs are only numbers that Ray hands out. Its processes find its name in NODE_NAME. Returns the name."""
        with mock.patch.dict(os.environ, env or {}):
            self.workers[name] = self._start(name, cpus, gpus, resources or {})
        return name

    def kill(self, name):
        """As a power cut would. Its name can then be given to a new node."""
        if node := self.workers.pop(name, None):
            self._nodes.remove_node(node, allow_graceful=False)

    def temporary_folder(self, name):
        """That node's own, in which its scratch folders are unless the job sets `scratch`."""
        return self.home / "tmp" / name

    def _start(self, name, cpus, gpus, resources, **options):
        self.temporary_folder(name).mkdir(parents=True, exist_ok=True)
        with mock.patch.dict(os.environ, NODE_NAME=name, TMPDIR=str(self.temporary_folder(name))):
            return self._nodes.add_node(
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0, name: 100, **resources},
                include_dashboard=False,
                **options,
            )


@contextmanager
def driver_only(folder):
    """A path to this folder that leads nowhere in any other process, as if only the driver's machine had the disk."""
    opened = os.open(folder, os.O_RDONLY)
    descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 900)
    os.close(opened)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextmanager
def ray_cluster(workers=("first", "second")):
    """A head that runs no work, and these nodes, each with 2 CPUs and 2 GPUs.

    Meanwhile this process's environment is fit for a driver, here or in a command. The nodes have no credentials: for
    a bucket of `support.buckets`, give the job its `storage_options`, or forward its `env`.
    """
    home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Short, since Ray puts sockets under it.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    settings = SETTINGS | {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface"),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
        "ROWMILL_VLLM": str(slotted_vllm.install(home)),
    }
    with mock.patch.dict(os.environ, settings):
        os.environ.pop("RAY_ADDRESS", None)
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its settings were in place"
        nodes = Cluster()
        try:
            cluster = LocalCluster(nodes, home)
            for name in workers:
                cluster.add_node(name)
            yield cluster
        finally:
            nodes.shutdown()
            shutil.rmtree(home, ignore_errors=True)
