"""Real processes for tests: a Prefect server, and the `rowmill` command."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from rowmill._util.child import Child, private_folder

BIN = Path(sys.executable).parent
SERVICES = Path(
    os.environ.get("ROWMILL_SERVICES")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rowmill-services"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120, what="the condition"):
    """The time-out only ends a test that would hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def responds(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        time.sleep(0.2)
        return False
    return True


@contextmanager
def service(command, ready_url, env=None, seconds=300):
    """Runs a server that cannot outlive the tests."""
    child = Child([str(word) for word in command], os.environ | (env or {}), private_folder())
    try:
        wait_for(lambda: not child.running or responds(ready_url), seconds, command[0])
        assert child.running, child.log.read_text()[-4000:]
        yield child
    finally:
        child.stop()


@contextmanager
def prefect_server(home, ui=False):
    """Yields its API's URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    env = {"PREFECT_HOME": str(home), "PREFECT_API_URL": url, "PREFECT_UI_ENABLED": str(ui)}
    with service([BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port], f"{url}/health", env):
        yield url


class _Command(subprocess.Popen):
    def __exit__(self, kind, *exc_info):
        if kind:  # A test that has failed must not wait for it.
            self.kill()
        super().__exit__(kind, *exc_info)


def start_rowmill(*args, cwd=None, env=None):
    """A variable set to None is unset."""
    env = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    command = [BIN / "rowmill", *map(str, args)]
    return _Command(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def rowmill(*args, **options):
    with start_rowmill(*args, **options) as process:
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
