"""Settings of the whole process that a library call needs for a while, and then puts back."""

import gc
import os
import resource
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

_RESERVED_FILES = 96

_lock = threading.Lock()
_users_of_many_files = 0
_usual_file_limits = (0, 0)
_long_imports = 0
_collector_was_on = False


@contextmanager
def environment_defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets those of the variables that are unset. For a library that reads them when it is imported or started."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def many_open_files() -> Iterator[None]:
    """The usual limit of 1,024 (256 on macOS) is too few sockets to keep a GPU busy. Blocks may overlap."""
    global _users_of_many_files, _usual_file_limits
    with _lock:
        if not _users_of_many_files:
            _usual_file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            _raise_file_limit(*_usual_file_limits)
        _users_of_many_files += 1
    try:
        yield
    finally:
        with _lock:
            _users_of_many_files -= 1
            if not _users_of_many_files:
                with suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, _usual_file_limits)


@contextmanager
def long_import() -> Iterator[None]:
    """Pauses the garbage collector, which would spend a fifth of the time on objects that all stay. May overlap."""
    global _long_imports, _collector_was_on
    with _lock:
        if not _long_imports:
            _collector_was_on = gc.isenabled()
            gc.disable()
        _long_imports += 1
    modules = len(sys.modules)
    try:
        yield
    finally:
        with _lock:
            _long_imports -= 1
            # This moves them to the oldest generation unvisited. It would also thaw what the caller has frozen.
            if len(sys.modules) > modules and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            if not _long_imports and _collector_was_on:
                gc.enable()


def file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def spare_sockets() -> int:
    """How many more the process can open, and still have descriptors for its store, scratch files and images."""
    free = file_limit() - len(os.listdir("/dev/fd"))
    return max(1, free // 4, free - _RESERVED_FILES)


def _raise_file_limit(soft: int, hard: int) -> None:
    for wanted in (65_536, 10_240, hard):
        with suppress(ValueError, OSError):
            if soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
