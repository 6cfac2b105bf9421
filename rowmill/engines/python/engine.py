"""Calls a function with a frame of rows at a time, in a thread of its own."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from rowmill._util.user_code import describe_error
from rowmill.engines import weights
from rowmill.engines.base import Engine
from rowmill.engines.batcher import Batcher
from rowmill.engines.python import fingerprint, frames
from rowmill.engines.python.loaded import Loaded
from rowmill.engines.python.source import Source
from rowmill.engines.warm import Lease
from rowmill.engines.worker import Worker
from rowmill.errors import BadJob, RowError, did_you_mean
from rowmill.job.settings import EngineSettings
from rowmill.job.tensors import Tensors
from rowmill.types import Model, Reply, Request

log = logging.getLogger(__name__)

_MOST_BATCH_BYTES = 64 << 20
# A call cannot be interrupted, so a run that stops leaves it behind. The next model must wait for the device.
_STOP_SECONDS, _UNLOAD_SECONDS = 4, 120


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    batch_size: int = Field(256, ge=1)
    files: list[Path] = Field(default_factory=list)

    @field_validator("files", mode="before")
    @classmethod
    def _take_one_or_many(cls, given: object) -> object:
        return given if isinstance(given, list | tuple) else [given]

    @classmethod
    def of(cls, settings: EngineSettings) -> "_Options":
        if unknown := settings.given_options.keys() - cls.model_fields.keys():
            hint = did_you_mean(min(unknown), cls.model_fields) or f" It has {' and '.join(cls.model_fields)}."
            raise BadJob(f"engine_options: the python engine has no option {min(unknown)}.{hint}")
        try:
            return cls(**settings.given_options)
        except ValidationError as error:
            first = error.errors()[0]
            raise BadJob(f"engine_options.{first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None


class PythonEngine(Engine):
    modes = ("predict",)
    packages = ("pandas",)
    loads_weights = True

    def __init__(self, settings: EngineSettings, model: Model) -> None:
        super().__init__(settings, model)
        self._size = _Options.of(settings).batch_size
        self.concurrency = 2 * self._size
        self._is_calling = False

    @classmethod
    def pin(cls, settings: EngineSettings) -> Model:
        """Imports nothing: a module may load its model as it is imported, and all of its answers may be stored."""
        if settings.tensors != Tensors(columns=settings.tensors.columns):
            raise BadJob("tensors: the python engine takes only tensors.columns. Type its values with output_schema.")
        if settings.function:
            Loaded.refuse_unfit(settings.function.value)
            name, code = "function", fingerprint.of(settings.function.value, reads_objects=not settings.revision)
        else:
            source = Source.find(str(settings.model))
            name, code = source.function, source.digest()
        files = _file_digests(settings)
        identity = {"engine": "python", "model": name, "code": code, "revision": settings.revision, "files": files}
        return Model("python", settings.model, settings.revision, identity=identity)

    @classmethod
    def after_run(cls, settings: EngineSettings, model: Model) -> None:
        if settings.function:
            fingerprint.keep(settings.function.value, model.identity["code"], reads_objects=not settings.revision)

    async def __aenter__(self) -> Self:
        self._thread = Worker("rowmill-function")
        try:
            await self._thread.call(self._load)
        except BaseException:
            self._thread.stop(0)
            raise
        self._batcher = Batcher(self._run, size=self._size, choose=self._choose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self._batcher.close()
        finally:
            self._thread.submit(lambda: self._lease.give_back(self._loaded))
            self._thread.stop(_STOP_SECONDS if self._is_calling else _UNLOAD_SECONDS)

    async def infer(self, request: Request) -> Reply:
        return await self._batcher.submit(request.body)

    def _load(self) -> None:
        settings, identity = self.settings, self.model.identity
        source = None if settings.function else Source.find(str(settings.model))
        is_same = _file_digests(settings) == identity["files"]
        if not is_same or (source and source.digest() != identity["code"]):
            raise BadJob(
                f"model: the code of {settings.model}, or one of engine_options.files, is not what the run began "
                "with. Run again; on a cluster, put the same files at the same paths on every node."
            )
        # The functions of one module share what it has loaded.
        key = ("python", source and source.path, *(identity[part] for part in ("code", "revision", "files")))
        self._lease: Lease[Loaded] = Lease(key, Loaded.unload, keep_warm=settings.keep_warm, held_for=settings.held_for)
        loaded = self._lease.take()
        self.was_warm = loaded is not None or source is None
        if not self.was_warm:
            log.info("Loading the model.")
        self._loaded = loaded or Loaded(source)
        if source:
            self._loaded.function(source.function)  # Refuses one that is not there, or cannot take a frame.

    def _choose(self, bodies: list[bytes]) -> range:
        first = bodies[: self._size]
        return range(max(1, min(len(first), _MOST_BATCH_BYTES // max(map(len, first), default=1))))

    async def _run(self, bodies: list[bytes]) -> Sequence[Reply | RowError]:
        def call() -> Sequence[Reply | RowError]:
            self._is_calling = True
            try:
                return self._call(bodies)
            finally:
                self._is_calling = False

        return await self._thread.call(call)

    def _call(self, bodies: list[bytes]) -> Sequence[Reply | RowError]:
        frame = frames.to_frame(bodies)
        # Looked up for each batch: a reference from here would keep the module's model on its device.
        given = self.settings.function
        function = given.value if given else self._loaded.function(self.model.identity["model"])
        try:
            with self._loaded.importing():
                values = frames.values_of(function(frame), len(bodies))
        except RowError:
            raise
        except (Exception, SystemExit) as error:  # The user's code.
            log.debug("A batch of %d rows failed.", len(bodies), exc_info=True)
            cause = describe_error(error)
        else:
            return list(map(frames.to_reply, values))
        # Only out here has the traceback let go of the batch's tensors.
        raise RowError("function", cause)


def _file_digests(settings: EngineSettings) -> tuple[str, ...]:
    files = [file.expanduser() for file in _Options.of(settings).files]
    if missing := [file for file in files if not file.exists()]:
        raise BadJob(f"engine_options.files: there is no {missing[0]}. Check the path.")
    return tuple(map(weights.digest, files))
