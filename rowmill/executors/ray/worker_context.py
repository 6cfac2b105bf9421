"""What a node is told of a run, and the proof that it sees the same files as the driver."""

import logging
import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import cloudpickle
import orjson

from rowmill._util import secrets
from rowmill._util.files import Location
from rowmill.engines import engine_class, weights
from rowmill.engines.key_options import by_value
from rowmill.errors import BadJob, StorageError, require
from rowmill.executors.base import Assignment
from rowmill.plan import Plan

_SHARED = "a folder that every node mounts at the same path and that Ray's user may write to"
_REMEDIES = {
    "scratch": f"Set scratch to {_SHARED}.",
    "store": f"Set store to a bucket, whose credentials cluster.forward_env can pass on, or to {_SHARED}.",
    "payload_log": f"Turn it off, or put the output in a bucket or in {_SHARED}.",
}
_FILE_SAMPLES = 8


# A worker's process is Rowmill's own, and keeps the driver's secrets hidden for as long as it lives.
_until_exit = ExitStack()


@dataclass(frozen=True)
class WorkerContext:
    """It holds secrets, so it travels only as a call's argument: Ray records environments and actors' arguments."""

    pickled_assignment: bytes = field(repr=False)
    """Unpickled only after `adopt`: a bucket's client may read its credentials from the variables as it is made."""
    plan: Plan = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    prefect_blocks: dict[str, str] = field(repr=False)
    hidden: frozenset[str] = field(repr=False)
    version: str
    working_folder: str
    log_level: int
    marker: str
    """The name of a file that the driver has left in each shared folder."""
    options: dict[str, Any] = field(repr=False)
    """The engine's options, with the files that they name by content."""
    files: list[str]
    """A few of the images or recordings that rows name."""

    def assignment(self) -> Assignment:
        return pickle.loads(self.pickled_assignment)

    def with_assignment(self, assignment: Assignment) -> "WorkerContext":
        return replace(self, pickled_assignment=cloudpickle.dumps(assignment))

    def adopt(self) -> None:
        """Makes this process stand in for the driver. Blocks; raises BadJob if it cannot."""
        if version("rowmill") != self.version:
            raise BadJob(f"It has Rowmill {version('rowmill')}, not {self.version}. Install the same on every node.")
        os.environ.update(self.variables)
        _until_exit.enter_context(secrets.hiding([*self.hidden, *self.variables.values()], self.prefect_blocks))
        with suppress(OSError):  # For relative paths in engine options.
            os.chdir(self.working_folder)
        assignment = self.assignment()
        self._check_folders(assignment)
        self._check_model(assignment)
        if assignment.engine.requests.has_audio:
            require("Mode transcribe, on every node,", "audio", "av")
        medium = "audio" if assignment.engine.requests.has_audio else "image"
        for file in self.files:
            if not os.access(file, os.R_OK):
                raise BadJob(f"{medium}_column: it cannot read {file}. Put the files in a bucket or a shared folder.")

    def _check_folders(self, assignment: Assignment) -> None:
        for name, folder in _shared_folders(assignment).items():
            try:
                (folder / self.marker).read()
                reply = folder / f"{self.marker}-{uuid.uuid4().hex[:8]}"
                reply.write(b"")
                reply.delete()
            except FileNotFoundError:
                raise BadJob(f"{name}: it does not see the driver's {folder.url}. {_REMEDIES[name]}") from None
            except StorageError as error:
                cause = error.__cause__ or error
                raise BadJob(f"{name}: it cannot use {folder.url}: {cause}. {_REMEDIES[name]}") from None

    def _check_model(self, assignment: Assignment) -> None:
        # Other weights under the same path would store their answers under this model's keys.
        model, remedy = assignment.model, "Put the same files at that path on every node"
        if model.is_folder and weights.digest(str(model.name)) != model.revision:
            how = "has other files in" if os.path.isdir(str(model.name)) else "does not see"
            raise BadJob(f"model: it {how} {model.name}. {remedy}, or use a hub name.")
        for name, value in _options_by_content(assignment).items():
            if value != self.options[name]:
                raise BadJob(f"engine_options.{name}: it does not see the file that the driver sees. {remedy}.")


@contextmanager
def worker_context(assignment: Assignment, plan: Plan) -> Iterator[WorkerContext]:
    """Blocks. While it lasts, each folder that replicas use holds a marker that only this run could have left."""
    engine, marker = assignment.engine, f".rowmill-cluster-{uuid.uuid4().hex}"
    named = {"storage": engine.images.storage_options, "engine": engine.options, "headers": engine.server.headers}
    variables = {
        *assignment.settings.cluster.forward_env,
        *secrets.references(named, "env"),
        *engine_class(assignment.model.engine).environment_variables(engine),
    }
    blocks = secrets.references(named, "block") | set(filter(None, [engine.server.api_key_block]))
    with ExitStack() as markers:
        for folder in _shared_folders(assignment).values():
            (folder / marker).write(b"A run on a Ray cluster is using this folder.\n")
            markers.callback(_remove, folder / marker)
        yield WorkerContext(
            pickled_assignment=cloudpickle.dumps(assignment),
            plan=replace(plan, chunks=()),
            variables={name: value for name, value in os.environ.items() if name in variables},
            prefect_blocks={name: secrets.reveal(f"block:{name}") for name in blocks},
            hidden=secrets.hidden_values(),
            version=version("rowmill"),
            working_folder=os.getcwd(),
            log_level=logging.getLogger("rowmill").getEffectiveLevel(),
            marker=marker,
            options=_options_by_content(assignment),
            files=_some_files(plan) if engine.requests.has_images or engine.requests.has_audio else [],
        )


def _shared_folders(assignment: Assignment) -> dict[str, Location]:
    folders = {"scratch": Location.of(assignment.scratch), "store": assignment.cache.store_root}
    return folders | {"payload_log": assignment.payload_log} if assignment.payload_log else folders


def _remove(marker: Location) -> None:
    with suppress(StorageError):
        marker.delete()


def _options_by_content(assignment: Assignment) -> dict[str, Any]:
    loads_weights = engine_class(assignment.model.engine).loads_weights
    return weights.by_content(by_value(assignment.engine.options)) if loads_weights else {}


def _some_files(plan: Plan) -> list[str]:
    chunks = [chunk for chunk in plan.chunks if chunk.missing]
    places: set[str] = set()
    for chunk in chunks[:: max(1, len(chunks) // _FILE_SAMPLES)]:
        for attachments in chunk.table()["attachments"].drop_null()[:1].to_pylist():
            places.update(orjson.loads(attachments).values())
    return sorted(place for place in places if os.path.isfile(place))
