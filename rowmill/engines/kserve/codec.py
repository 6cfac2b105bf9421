"""Several rows' tensors as one inference request, and its response as a reply for each row. It does no I/O."""

import math
from typing import Any

import orjson

from rowmill._util import jsontext
from rowmill.engines.kserve.shapes import flattened, nested
from rowmill.engines.statuses import bad_reply
from rowmill.errors import EngineDown, RowError, did_you_mean
from rowmill.types import JsonOutput, Reply

InferenceRequest = dict[str, Any]
"""One row's, as mode predict writes it."""


def shapes_of(row: InferenceRequest) -> list[list[int]]:
    """Only rows of equal shapes can share a batch."""
    return [tensor["shape"] for tensor in row["inputs"]]


def encode(rows: list[InferenceRequest]) -> bytes:
    if len(rows) == 1:
        return orjson.dumps(rows[0])
    inputs = []
    for tensors in zip(*(row["inputs"] for row in rows), strict=True):
        data = [value for tensor in tensors for value in tensor["data"]]
        inputs.append(tensors[0] | {"shape": [len(rows), *tensors[0]["shape"][1:]], "data": data})
    return orjson.dumps(rows[0] | {"inputs": inputs})


def decode(rows: list[InferenceRequest], body: bytes, *, has_batch_dimension: bool) -> list[Reply]:
    """Raises RowError, RetryLater or EngineDown; nothing else."""
    try:
        outputs = {tensor["name"]: tensor for tensor in jsontext.loads(body)["outputs"]}
        asked = [tensor["name"] for tensor in rows[0].get("outputs", ())]
        if missing := [name for name in asked if name not in outputs]:
            given, hint = ", ".join(outputs) or "nothing", did_you_mean(missing[0], outputs) or " Correct it."
            raise EngineDown(f"tensors.outputs: the model gave {given}, not {missing[0]}.{hint}")
        columns = {name: _by_row(outputs[name], len(rows), has_batch_dimension) for name in asked or outputs}
        by_row = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        return [Reply(JsonOutput(jsontext.dumps(row))) for row in by_row]
    except (ValueError, LookupError, TypeError):
        raise bad_reply(body) from None


def _by_row(tensor: dict[str, Any], rows: int, has_batch_dimension: bool) -> list[Any]:
    values, _ = flattened(tensor["data"])
    shape = tensor["shape"] if has_batch_dimension else [1, *tensor["shape"]]
    if math.prod(shape) != len(values):
        raise ValueError(shape)
    if shape[:1] != [rows]:
        raise RowError("invalid output", f"{tensor['name']} has the shape {shape}, which is not one entry a row")
    return nested(values, shape)
