"""A child process that dies with Rowmill, with all that it started, even when Rowmill is killed.

Run as a script, this file is the guard that stands between the two. It holds a pipe from Rowmill, which the kernel
closes however Rowmill ends. So it imports nothing but the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_GRACE_SECONDS = 3


def private_folder() -> Path:
    """For a child's socket and log. Not under the job's scratch, since a socket's path has about 100 bytes."""
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="rowmill-", dir=parent if len(parent) < 70 else "/tmp"))


class Child:
    """`folder` is removed when the child is stopped or orphaned, and stays when the child ends by itself."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], folder: Path, pass_fds: Sequence[int] = ()
    ) -> None:
        self._folder = folder
        self.log = folder / "log"
        with self.log.open("wb") as log:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(folder), *command],
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._guard.poll() is None

    def stop(self) -> None:
        """Blocks for a few seconds at most."""
        if self._guard.stdin and not self._guard.stdin.closed:
            self._guard.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._guard.wait(_GRACE_SECONDS + 2)
            with suppress(ProcessLookupError, PermissionError):  # In case the guard itself was killed.
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _guard(folder: str, command: list[str]) -> None:
    ended, orphaned = threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: None)
    if os.fork() == 0:
        _stand_in(folder)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)

    def watch_parent() -> None:
        os.read(0, 1)
        orphaned.set()
        ended.set()

    def watch_child() -> None:
        code = child.wait()
        print(f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}", flush=True)
        ended.set()

    for watch in (watch_parent, watch_child):
        threading.Thread(target=watch, daemon=True).start()
    ended.wait()
    os.killpg(0, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while child.returncode is None and time.monotonic() < deadline:
        time.sleep(0.02)
    if orphaned.is_set():
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _stand_in(folder: str) -> None:
    """For a guard that is killed: a Ray worker kills its direct children when its node fails. Never returns."""
    try:
        os.closerange(3, 1024)
        os.read(0, 1)
        time.sleep(_GRACE_SECONDS + 1)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _guard(sys.argv[1], sys.argv[2:])
