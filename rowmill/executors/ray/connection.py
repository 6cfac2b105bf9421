"""This process's one connection to a running cluster. Nothing here ever starts one."""

import ctypes
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import ray

from rowmill._util.process import environment_defaults
from rowmill._util.telemetry import USAGE_REPORTING_OFF
from rowmill.errors import BadJob, EngineDown
from rowmill.executors.ray.notices import RAY_THREADS, notices_to_log
from rowmill.executors.ray.sizing import Resources

_CONNECT_SECONDS = 10

_lock = threading.Lock()
_while_connected = ExitStack()
_users: list[str] = []
"""The address of each run that shares the connection that Rowmill made."""


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    resources: Resources


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Blocks. A connection that the caller's own `ray.init` made is used, and left open."""
    with _lock:
        ours = bool(_users) or not ray.is_initialized()
        if not ray.is_initialized():
            _connect(address)
            _while_connected.enter_context(notices_to_log())
        elif address not in ("auto", *_users) and _port(address) != _port(ray.get_runtime_context().gcs_address):
            raise BadJob(
                f"cluster.address is {address}, but this process is connected to "
                f"{ray.get_runtime_context().gcs_address}, and Ray allows only one cluster. Use another process."
            )
        if ours:
            _users.append(address)
    try:
        yield
    finally:
        with _lock:
            if ours:
                _users.remove(address)
                if not _users:
                    _disconnect()


def live_nodes() -> list[Node]:
    """Blocks."""
    return [Node(one["NodeID"], one["NodeManagerAddress"], one["Resources"]) for one in ray.nodes() if one["Alive"]]


def _connect(address: str) -> None:
    named = (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address
    if named == "local" or "://" in named:  # With `local`, Ray would start a cluster.
        raise BadJob(f"cluster.address is auto and RAY_ADDRESS is {named}. Unset it, or name the head's host:port.")
    try:
        if named != "auto":
            _try_socket(named)
        with environment_defaults(USAGE_REPORTING_OFF), _keeping_sigterm():
            ray.init(named, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        raise EngineDown(
            f"cluster.address: cannot join a Ray cluster at {named}: {cause}.\nRun Rowmill on a node of a running "
            "cluster, or leave cluster.address empty to go on without one: stored answers are kept."
        ) from error


def _disconnect() -> None:
    # Ray prints the notices that it has held back as repeats, so this too is done on a thread that counts as Ray's.
    with _while_connected, _keeping_sigterm(), ThreadPoolExecutor(1, f"{RAY_THREADS}shutdown") as thread:
        thread.submit(ray.shutdown).result()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray sets a handler that takes SIGTERM for a crash, and resets it when it disconnects.

    Python's `signal` sees neither, and works only on the main thread, so this goes through Python's C API too.
    """
    get_native = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    set_native = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    handler, native = signal.getsignal(signal.SIGTERM), get_native(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is not threading.main_thread() or handler is None:
            set_native(signal.SIGTERM, native)
        else:
            signal.signal(signal.SIGTERM, handler)


def _try_socket(address: str) -> None:
    """Ray itself keeps trying a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


def _port(address: str) -> str:
    return address.rpartition(":")[2]
