"""The Open Inference Protocol (V2) over REST: MLServer, KServe, Triton."""

import math
import re
from typing import Any, NamedTuple, Self

import orjson

from rowmill._util import jsontext
from rowmill.engines.base import Engine
from rowmill.engines.batcher import Batcher
from rowmill.engines.http import HttpClient, api_key
from rowmill.engines.kserve import metadata as kserve_metadata
from rowmill.engines.kserve.shapes import flattened, nested
from rowmill.engines.openai.codecs.base import bad_reply
from rowmill.errors import BadJob, EngineDown, RetryLater, RowError, Throttled, Unreachable, did_you_mean
from rowmill.job import Job
from rowmill.store import Store
from rowmill.types import Answer, Model, Request

_DEFAULTS = {"batch_size": 256, "batch_wait": 0.01, "parallel_batches": 4}
_MOST_BATCH_BYTES = 4 << 20
_USUAL_BATCH_VALUES = 1 << 18
_MOST_SUSPECTS = 10_000
# A quote inside a text is escaped, so no cell can look like this.
_SHAPES = re.compile(rb'"shape":\[[\d,]*\]')


class _Row(NamedTuple):
    body: bytes
    shapes: list[bytes]
    alone: bool


class KServeEngine(Engine):
    modes = ("predict",)
    harmless_options = frozenset(_DEFAULTS)

    def __init__(self, job: Job, model: Model) -> None:
        super().__init__(job, model)
        self._servers, self._path = kserve_metadata.locate(job)
        options = _DEFAULTS | {"batch_size": _usual_batch_size(model.metadata)} | _options(job)
        self._size = int(options["batch_size"]) if model.metadata.get("takes_batches", True) else 1
        self._wait = options["batch_wait"]
        self._lanes = int(options["parallel_batches"]) * len(self._servers)
        # One batch waits for each that is in flight.
        self.concurrency = 2 * self._size * self._lanes
        self._has_answered = False
        self._suspects: dict[bytes, int] = {}

    @classmethod
    def look_up(cls, job: Job, store: Store) -> dict[str, Any]:
        _options(job)
        return kserve_metadata.look_up(job, store)

    async def __aenter__(self) -> Self:
        client = HttpClient(self._servers, key=api_key(self.job), timeout=self.job.request_timeout)
        self._client = await client.__aenter__()
        self._batcher = Batcher(self._run, size=self._size, wait=self._wait, lanes=self._lanes, choose=self._choose)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self._batcher.close()
        finally:
            await self._client.__aexit__()

    async def infer(self, request: Request) -> Answer:
        failures = self._suspects.pop(request.key, 0)
        try:
            answer = await self._batcher.submit(_Row(request.body, _SHAPES.findall(request.body), failures > 0))
        except (Throttled, Unreachable):
            raise
        except RetryLater as error:
            # The row failed by itself. Back among others, it would have their batch halved all over again.
            self._suspects[request.key] = failures + 1
            if len(self._suspects) > _MOST_SUSPECTS:
                del self._suspects[next(iter(self._suspects))]
            if failures + 2 >= self.job.max_attempts and await self._is_a_verdict(error):
                kind, detail, status = error.failure
                detail = f"{detail} (the model is ready; its server's log has the cause)"
                raise RowError(kind, detail, status) from None
            raise
        self._has_answered = True
        return answer

    async def _is_a_verdict(self, error: RetryLater) -> bool:
        """MLServer answers 500 to inputs that its model cannot take. A wrong job must not pass for an outage."""
        if self._has_answered or error.failure.status != 500:
            return False
        try:
            await self._client.send(f"{self._path}/ready")
        except (RetryLater, RowError, EngineDown):
            return False
        return True

    def _choose(self, waiting: list[_Row]) -> list[int]:
        first = waiting[0]
        most = 1 if first.alone else max(1, min(self._size, _MOST_BATCH_BYTES // len(first.body)))
        alike = [at for at, row in enumerate(waiting) if not at or (row.shapes == first.shapes and not row.alone)]
        return alike[:most]

    async def _run(self, rows: list[_Row]) -> list[Answer]:
        request, *others = [orjson.loads(row.body) for row in rows]
        for position, tensor in enumerate(request["inputs"] if others else ()):
            tensor["shape"][0] = len(rows)
            for other in others:
                tensor["data"] += other["inputs"][position]["data"]
        reply = await self._client.send(f"{self._path}/infer", orjson.dumps(request))
        try:
            outputs = {tensor["name"]: tensor for tensor in jsontext.loads(reply)["outputs"]}
            names = [tensor["name"] for tensor in request.get("outputs", ())]
            for name in (name for name in names if name not in outputs):
                given, hint = ", ".join(outputs) or "nothing", did_you_mean(name, outputs) or " Correct it."
                raise EngineDown(f"tensors.outputs: the model gave {given}, not {name}.{hint}")
            columns = {name: self._by_row(outputs[name], len(rows)) for name in names or outputs}
            by_row = zip(*columns.values(), strict=True)
            return [Answer(jsontext.dumps(dict(zip(columns, values, strict=True)))) for values in by_row]
        except (ValueError, LookupError, TypeError):
            raise bad_reply(reply) from None

    def _by_row(self, tensor: dict[str, Any], rows: int) -> list[Any]:
        shape, (values, _) = tensor["shape"], flattened(tensor["data"])
        if not self.model.metadata.get("has_batch_dimension", True):
            shape = [1, *shape]
        if math.prod(shape) != len(values):
            raise ValueError(shape)
        if shape[:1] != [rows]:
            raise RowError("invalid output", f"{tensor['name']} has the shape {shape}, which is not one entry a row")
        return nested(values, shape)


def _options(job: Job) -> dict[str, float]:
    options = {name.replace("-", "_"): value for name, value in job.engine_options.items() if value is not None}
    for name, value in options.items():
        if name not in _DEFAULTS:
            hint = did_you_mean(name, _DEFAULTS) or f" It has {', '.join(_DEFAULTS)}."
            raise BadJob(f"engine_options: the kserve engine has no option {name}.{hint}")
        if name == "batch_wait" and not (type(value) in (int, float) and 0 <= value < math.inf):
            raise BadJob(f"engine_options.{name} cannot be {value!r}. Give seconds, such as {_DEFAULTS[name]}.")
        if name != "batch_wait" and not (type(value) is int and value > 0):
            raise BadJob(f"engine_options.{name} cannot be {value!r}. Give a whole number, such as {_DEFAULTS[name]}.")
    return options


def _usual_batch_size(metadata: dict[str, Any]) -> int:
    """Smaller for large rows, such as images, since several batches of them are in memory."""
    values = sum(abs(math.prod(tensor["shape"] or ())) for tensor in metadata.get("inputs", ()))
    return int(max(1, min(_DEFAULTS["batch_size"], _USUAL_BATCH_VALUES // max(1, values))))
