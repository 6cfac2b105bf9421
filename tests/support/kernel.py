"""A real Jupyter kernel, driven as a notebook's front end drives it."""

import os
from contextlib import contextmanager

from jupyter_client import KernelManager


class Kernel:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def start(self, code):
        return self._client.execute(code)

    def outputs(self, started):
        """Waits for the cell. Returns the kind and the content of each thing that it showed."""
        shown = []
        while True:
            message = self._client.get_iopub_msg(timeout=800)
            if message["parent_header"].get("msg_id") != started:
                continue
            if message["content"].get("execution_state") == "idle":
                return shown
            if message["msg_type"] not in ("status", "execute_input"):
                shown.append((message["msg_type"], message["content"]))

    def run(self, code):
        shown = self.outputs(self.start(code))
        errors = [line for kind, content in shown if kind == "error" for line in content["traceback"]]
        assert not errors, "\n".join(errors)
        return shown

    def value(self, expression):
        """As the cell shows it in plain text."""
        return dict(self.run(expression))["execute_result"]["data"]["text/plain"]


@contextmanager
def kernel(folder, env=None):
    manager = KernelManager(kernel_name="python3", ip="127.0.0.1")
    manager.start_kernel(cwd=str(folder), env=os.environ | {"IPYTHONDIR": str(folder / ".ipython")} | (env or {}))
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
