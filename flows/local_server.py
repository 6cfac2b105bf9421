"""A Prefect server with its UI and its scheduler, on this machine only. It dies with the process that started it."""

import http.client
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rowmill._util.child import Child, private_folder
from rowmill._util.telemetry import usage_reporting_off
from rowmill.errors import RowmillError

_START_SECONDS = 300


@contextmanager
def local_server(port: int) -> Iterator[Child]:
    """Sets PREFECT_API_URL, for this process's children."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise RowmillError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. If a Prefect server runs there, set "
            f"PREFECT_API_URL=http://127.0.0.1:{port}/api to use it. Otherwise choose another with --port."
        ) from error
    os.environ.update(usage_reporting_off(), PREFECT_API_URL=f"http://127.0.0.1:{port}/api")
    command = [sys.executable, "-P", "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    server = Child(command, {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"} | os.environ, private_folder())
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(port):
            if not server.running or time.monotonic() > deadline:
                last_lines = "\n".join(server.log.read_text(errors="replace").splitlines()[-5:])
                raise RowmillError(
                    f"Prefect's server did not start.\n{last_lines}\n"
                    "If its database is at fault, set PREFECT_HOME to a new folder: no stored answer depends on it."
                )
            time.sleep(0.2)
        yield server
    finally:
        server.stop()


def _answers(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
            connection.request("GET", "/api/health")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
