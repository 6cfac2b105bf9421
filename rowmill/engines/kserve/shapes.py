"""A tensor's values, between nested lists and a flat list with a shape."""

import math
from typing import Any


def nested(values: list[Any], shape: list[int]) -> Any:
    """Values in row-major order as lists of this shape, or the one value where the shape is empty."""
    if len(shape) < 2:
        return values if shape else values[0]
    step = math.prod(shape[1:])
    return [nested(values[index * step : (index + 1) * step], shape[1:]) for index in range(shape[0])]


def flattened(value: Any) -> tuple[list[Any], list[int]]:
    """Nested lists as their values in row-major order, and their shape. Raises ValueError when they are ragged."""
    values, shape = [value], []
    while any(type(item) is list for item in values):
        lengths = {len(item) if type(item) is list else -1 for item in values}
        if len(lengths) > 1:
            raise ValueError("holds lists of different lengths")
        shape.append(lengths.pop())
        values = [inner for item in values for inner in item]
    return values, shape


def fitted(shape: list[int], wanted: list[int]) -> list[int] | None:
    """`wanted` with each -1 filled in, if values of this shape can fill it."""
    if len(shape) == len(wanted) and all(want in (-1, have) for have, want in zip(shape, wanted, strict=True)):
        return shape
    # Only flat values are folded: a [3, 2] cell read as [2, 3] would be accepted and wrong.
    if sum(length != 1 for length in shape) > 1 and sum(length != 1 for length in wanted) > 1:
        return wanted if [n for n in shape if n != 1] == [n for n in wanted if n != 1] else None
    size, fixed = math.prod(shape), math.prod(length for length in wanted if length != -1)
    if -1 not in wanted:
        return wanted if size == fixed else None
    if wanted.count(-1) > 1 or not fixed or size % fixed:
        return None
    return [size // fixed if length == -1 else length for length in wanted]
