"""A real Ray cluster on this machine that stays on loopback. Start Ray in no other way.

Ray probes cloud metadata addresses even with its usage statistics off, unless it has all of these settings together.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from support import slotted_vllm
from support.loopback import SETTINGS


class LocalCluster:
    def __init__(self, nodes, home):
        self._nodes = nodes
        self.home = home

    @property
    def address(self):
        return self._nodes.address

    def add_node(self, name, cpus=2, gpus=2, resources=None):
        """Its GPUs are only numbers that Ray hands out. Its processes find its name in NODE_NAME."""
        with mock.patch.dict(os.environ, NODE_NAME=name):
            return self._nodes.add_node(
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0, name: 100, **(resources or {})},
                include_dashboard=False,
            )

    def kill(self, node):
        if node in self._nodes.list_all_nodes():
            self._nodes.remove_node(node, allow_graceful=False)


@contextmanager
def ray_cluster():
    """A cluster with no node yet. Meanwhile this process's environment is fit for a driver, here or in a command."""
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
            yield LocalCluster(nodes, home)
        finally:
            nodes.shutdown()
            shutil.rmtree(home, ignore_errors=True)
