"""What a node is told of a run, and the proof that it sees the same files as the driver."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson

from rowmill._util import secrets
from rowmill._util.files import Location
from rowmill.engines import engine_class, weights
from rowmill.errors import BadJob, StorageError
from rowmill.pipeline.run import Run
from rowmill.plan import Plan

_SHARED = "a folder that every node mounts at the same path and that Ray's user may write to"
_REMEDIES = {
    "scratch": f"Set scratch to {_SHARED}.",
    "store": f"Set store to a bucket, whose credentials cluster.forward_env can pass on, or to {_SHARED}.",
    "payload_log": f"Turn it off, or put the output in a bucket or in {_SHARED}.",
}
_IMAGE_SAMPLES = 8


@dataclass(frozen=True)
class WorkerContext:
    """It holds secrets, so it travels only as a call's argument: Ray records environments and actors' arguments."""

    run: Run = field(repr=False)
    plan: Plan = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    blocks: dict[str, str] = field(repr=False)
    version: str
    folder: str
    log_level: int
    mark: str
    options: dict[str, Any] = field(repr=False)
    """The engine's options, with the files that they name by content."""
    images: list[str]

    def adopt(self) -> None:
        """Makes this process stand in for the driver. Blocks; raises BadJob if it cannot."""
        if version("rowmill") != self.version:
            raise BadJob(f"It has Rowmill {version('rowmill')}, not {self.version}. Install the same on every node.")
        os.environ.update(self.variables)
        secrets.blocks.update(self.blocks)
        for secret in (*self.variables.values(), *self.blocks.values()):
            secrets.remember(secret.strip())
        self.run.job.model_dump(mode="json")  # Shows its credentials to `redact`.
        with suppress(OSError):  # For relative paths in engine options.
            os.chdir(self.folder)
        self._check_folders()
        self._check_model()
        for image in self.images:
            if not os.access(image, os.R_OK):
                raise BadJob(f"image_column: it cannot read {image}. Put the images in a bucket or a shared folder.")

    def _check_folders(self) -> None:
        for name, folder in _shared_folders(self.run).items():
            try:
                (folder / self.mark).read()
                reply = folder / f"{self.mark}-{uuid.uuid4().hex[:8]}"
                reply.write(b"")
                reply.delete()
            except FileNotFoundError:
                raise BadJob(f"{name}: it does not see the driver's {folder.url}. {_REMEDIES[name]}") from None
            except StorageError as error:
                cause = error.__cause__ or error
                raise BadJob(f"{name}: it cannot use {folder.url}: {cause}. {_REMEDIES[name]}") from None

    def _check_model(self) -> None:
        # Other weights under the same path would store their answers under this model's keys.
        model, remedy = self.run.model, "Put the same files at that path on every node"
        if model.is_folder and weights.digest(Path(str(model.name))) != model.revision:
            how = "has other files in" if os.path.isdir(str(model.name)) else "does not see"
            raise BadJob(f"model: it {how} {model.name}. {remedy}, or use a hub name.")
        for name, value in _options_by_content(self.run).items():
            if value != self.options[name]:
                raise BadJob(f"engine_options.{name}: it does not see the file that the driver sees. {remedy}.")


@contextmanager
def briefing(run: Run, plan: Plan) -> Iterator[WorkerContext]:
    """Blocks. While it lasts, each folder that replicas use holds a mark that only this run could have left."""
    job, mark = run.job, f".rowmill-cluster-{uuid.uuid4().hex}"
    settings = {"storage": job.storage_options, "engine": job.engine_options}
    variables = {*job.cluster.forward_env, *_variables_in(settings), *_engine_variables(run)}
    blocks = {*secrets.block_names(settings), job.api_key_block}
    with ExitStack() as marks:
        for folder in _shared_folders(run).values():
            (folder / mark).write(b"A run on a Ray cluster is using this folder.\n")
            marks.callback(_remove, folder / mark)
        yield WorkerContext(
            _anchored(run),
            replace(plan, chunks=()),
            {name: value for name, value in os.environ.items() if name in variables},
            {name: value for name, value in secrets.blocks.items() if name in blocks},
            version("rowmill"),
            os.getcwd(),
            logging.getLogger("rowmill").getEffectiveLevel(),
            mark,
            _options_by_content(run),
            _some_images(plan) if job.image_column else [],
        )


def _shared_folders(run: Run) -> dict[str, Location]:
    payloads = {} if run.job.payload_log == "off" else {"payload_log": run.targets.beside("payloads")}
    return {"scratch": Location.of(run.scratch), "store": run.targets.store, **payloads}


def _remove(mark: Location) -> None:
    with suppress(StorageError):
        mark.delete()


def _anchored(run: Run) -> Run:
    """A node has another working folder and another home, and need not see the input."""
    targets = replace(run, limit=None).targets
    paths = {"store": targets.store.path} if targets.store.is_local else {}
    if targets.output.is_local:
        paths["output"] = targets.output.path + "/" * targets.is_folder
    return replace(run, job=run.job.model_copy(update=paths))


def _variables_in(value: Any) -> set[str]:
    if isinstance(value, dict):
        return {name for inner in value.values() for name in _variables_in(inner)}
    return {value.removeprefix("env:")} if isinstance(value, str) and value.startswith("env:") else set()


def _engine_variables(run: Run) -> list[str]:
    if engine_class(run.model.engine).loads_weights:
        return ["HF_TOKEN"]
    if run.job.api_key_env:
        return [run.job.api_key_env]
    return ["OPENAI_API_KEY"] if run.model.engine == "openai" and not run.job.api_key_block else []


def _options_by_content(run: Run) -> dict[str, Any]:
    return weights.by_content(run.job.engine_options) if engine_class(run.model.engine).loads_weights else {}


def _some_images(plan: Plan) -> list[str]:
    chunks = [chunk for chunk in plan.chunks if chunk.missing]
    places: set[str] = set()
    for chunk in chunks[:: max(1, len(chunks) // _IMAGE_SAMPLES)]:
        for attachments in chunk.table()["attachments"].drop_null()[:1].to_pylist():
            places.update(orjson.loads(attachments).values())
    return sorted(place for place in places if os.path.isfile(place))
