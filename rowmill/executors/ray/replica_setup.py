"""What a replica is told of a run, and the proof that its node sees the same store and model as the driver."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from rowmill._util.files import Location
from rowmill.engines import engine_class, weights
from rowmill.engines.key_options import by_value
from rowmill.engines.python.source import Source
from rowmill.errors import BadJob, StorageError, require
from rowmill.executors.base import Assignment
from rowmill.executors.ray import pickling
from rowmill.executors.ray.chunk_files import fetch_chunk, share_chunk
from rowmill.executors.ray.worker_context import WorkerContext
from rowmill.plan import Chunk, Plan

_MOUNTED = "a folder that every node mounts at the same path, with Ray running as the driver's user"
_REMEDIES = {
    "store": f"Set store to a bucket, whose credentials cluster.forward_env can pass on, or to {_MOUNTED}.",
    "payload_log": f"Turn it off, or put the output in a bucket or in {_MOUNTED}.",
}
_FILE_SAMPLES = 8


@dataclass(frozen=True)
class ReplicaSetup:
    """It holds secrets, so it travels only as a call's argument."""

    assignment: Assignment
    plan: Plan
    """Without its chunks."""
    markers: dict[str, Location]
    """By setting, a file that only this run could have left."""
    options: dict[str, Any] = field(repr=False)
    """The engine's options, with the files that they name by content."""
    sample: Chunk | None
    """Some requests that name images or recordings."""
    code: dict[Path, bytes] = field(repr=False)
    """The user's own modules that the python engine imports, by relative path. The first has the function."""

    def on_this_node(self, scratch: Path) -> tuple[Assignment, Plan]:
        """Blocks. Raises BadJob if no replica could work here."""
        self._check_folders()
        self._check_model()
        root, answered = self.assignment.cache.store_root, self.plan.answered
        if self.sample:
            self._check_media(fetch_chunk(self.sample, root, scratch))
        engine = replace(self.assignment.engine, model=self._function(scratch)) if self.code else self.assignment.engine
        plan = replace(self.plan, answered=answered and fetch_chunk(answered, root, scratch))
        return replace(self.assignment, engine=engine, scratch=scratch), plan

    def _check_folders(self) -> None:
        for name, marker in self.markers.items():
            folder = self.assignment.cache.store_root if name == "store" else marker.parent
            try:
                marker.read()
                reply = folder / f"{marker.name}-{uuid.uuid4().hex[:8]}"
                reply.write(b"")
                reply.delete()
            except FileNotFoundError:
                raise BadJob(f"{name}: it does not see the driver's {folder.url}. {_REMEDIES[name]}") from None
            except StorageError as error:
                cause = error.__cause__ or error
                raise BadJob(f"{name}: it cannot use {folder.url}: {cause}. {_REMEDIES[name]}") from None

    def _check_model(self) -> None:
        # Other weights under the same path would store their answers under this model's keys.
        model, remedy = self.assignment.model, "Put the same files at that path on every node"
        if model.is_folder and weights.digest(str(model.name)) != model.revision:
            how = "has other files in" if os.path.isdir(str(model.name)) else "does not see"
            raise BadJob(f"model: it {how} {model.name}. {remedy}, or use a hub name.")
        for name, value in _options_by_content(self.assignment).items():
            if value != self.options[name]:
                raise BadJob(f"engine_options.{name}: it does not see the file that the driver sees. {remedy}.")

    def _check_media(self, sample: Chunk) -> None:
        medium = "audio" if self.assignment.engine.requests.has_audio else "image"
        if medium == "audio":
            require("Mode transcribe, on every node,", "audio", "av")
        for request in islice(sample.requests(), _FILE_SAMPLES):
            for file in orjson.loads(request.attachments or b"{}").values():
                if os.path.isabs(file) and not os.access(file, os.R_OK):
                    raise BadJob(f"{medium}_column: it cannot read {file}. Put the files in a bucket or {_MOUNTED}.")

    def _function(self, scratch: Path) -> str:
        """The node's own module if its code is the same, since it may read files beside it. Otherwise a copy."""
        named = str(self.assignment.engine.model)
        with suppress(BadJob, OSError):
            if Source.find(named).digest() == self.assignment.model.identity["code"]:
                return named
        copies = {scratch / "driver-code" / path: content for path, content in self.code.items()}
        for path, content in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return f"{next(iter(copies))}:{named.rpartition(':')[2]}"


@dataclass(frozen=True)
class PackedSetup:
    context: WorkerContext
    pickled: bytes = field(repr=False)

    def unpack(self) -> ReplicaSetup:
        """Makes this process stand in for the driver. Raises BadJob."""
        self.context.adopt()
        try:
            return pickle.loads(self.pickled)
        except ImportError as error:
            raise BadJob(f"{error}. Install the same packages on every node.") from None


@contextmanager
def replica_setup(assignment: Assignment, plan: Plan, folder: Location) -> Iterator[PackedSetup]:
    """Blocks. `folder` is the run's shared one."""
    engine, marker = assignment.engine, f".rowmill-cluster-{uuid.uuid4().hex}"
    named = {"storage": engine.images.storage_options, "engine": engine.options, "headers": engine.server.headers}
    key = {"key": f"block:{engine.server.api_key_block}"} if engine.server.api_key_block else {}
    variables = engine_class(assignment.model.engine).environment_variables(engine)
    context = WorkerContext.of([*assignment.settings.cluster.forward_env, *variables], named | key)
    folders = {"store": folder, "payload_log": assignment.payload_log}
    markers = {name: place / marker for name, place in folders.items() if place}
    sample = None
    if engine.requests.has_images or engine.requests.has_audio:
        sample = share_chunk(plan.canary or next(chunk for chunk in plan.chunks if chunk.to_ask), folder)
    bare = replace(plan, chunks=(), answered=plan.answered and share_chunk(plan.answered, folder))
    setup = ReplicaSetup(assignment, bare, markers, _options_by_content(assignment), sample, _code(assignment))
    with ExitStack() as written:
        for file in markers.values():
            file.write(b"A run on a Ray cluster is using this folder.\n")
            written.callback(file.discard)
        yield PackedSetup(context, pickling.dumps(setup))


def _options_by_content(assignment: Assignment) -> dict[str, Any]:
    loads_weights = engine_class(assignment.model.engine).loads_weights
    return weights.by_content(by_value(assignment.engine.options)) if loads_weights else {}


def _code(assignment: Assignment) -> dict[Path, bytes]:
    if assignment.model.engine != "python" or assignment.engine.function:
        return {}
    source = Source.find(str(assignment.engine.model))
    files = [] if source.is_a_library else [source.path, *source.files]
    return {file.relative_to(source.root): file.read_bytes() for file in files}
