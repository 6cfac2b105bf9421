"""Calls a function for each of some items, each time in a scratch folder of its own."""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from rowmill._util.files import Location
from rowmill._util.scratch import scratch_folder
from rowmill.cluster.files import SharedFiles
from rowmill.errors import BadJob

T = TypeVar("T")
R = TypeVar("R")


class Workers:
    """It does the work in this process. `RayWorkers` sends it to a cluster, and falls back on this.

    Either way a task gets copies of its function and its item, so what it changes is lost unless it returns it.
    In those copies and in its result, a `Path` in the sender's scratch folder becomes the same place in the receiver's,
    and the sender's `Workers` and `SharedFiles` become the receiver's.
    """

    def __init__(self, folder: Location, scratch: Path) -> None:
        self.files = SharedFiles(folder, scratch)

    def most_shards(self) -> int:
        return 8

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Raises the error of the first item that has one."""
        pickled, folder, scratch = self.dumps(function), self.files.folder, self.files.scratch
        return [self.loads(run_task(folder, str(scratch), pickled, self.dumps(item))) for item in items]

    def call(self, function: Callable[[], R]) -> R:
        return self.map(partial(_call, function), [None])[0]

    def call_here(self, function: Callable[[], R]) -> R:
        """For work that needs this machine's files or its access."""
        return Workers.map(self, partial(_call, function), [None])[0]

    def dumps(self, value: object) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self.files.scratch).dump(value)
        return file.getvalue()

    def loads(self, pickled: bytes) -> Any:
        return _Unpickler(io.BytesIO(pickled), self).load()


def run_task(folder: Location, scratch_parent: str | None, function: bytes, item: bytes) -> bytes:
    with scratch_folder(scratch_parent) as scratch:
        workers = Workers(folder, scratch)
        try:
            loaded = workers.loads(function)
        except (ImportError, AttributeError) as error:
            raise BadJob(f"{error}. Install the same packages on every node.") from error
        return workers.dumps(loaded(workers.loads(item)))


def _call(function: Callable[[], R], _: None) -> R:
    return function()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, scratch: Path) -> None:
        super().__init__(file)
        self._scratch = scratch

    def persistent_id(self, value: object) -> tuple[str, ...] | None:
        if isinstance(value, Workers):
            return ("workers",)
        if isinstance(value, SharedFiles):
            return ("files",)
        if isinstance(value, Path) and value.is_relative_to(self._scratch):
            return ("path", str(value.relative_to(self._scratch)))
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, workers: Workers) -> None:
        super().__init__(file)
        self._workers = workers

    def persistent_load(self, reference: tuple[str, ...]) -> object:
        kind, *path = reference
        files = self._workers.files
        return {"workers": self._workers, "files": files, "path": files.scratch.joinpath(*path)}[kind]
