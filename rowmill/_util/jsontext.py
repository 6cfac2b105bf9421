"""JSON text that loses nothing: orjson where it is exact, the standard library where it is not."""

import base64
import dataclasses
import datetime as dt
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson

_DIGITS = bytes(48 if byte in b"-0123456789" else 46 if byte == 46 else 32 for byte in range(256))
# Any integer of fewer characters, its sign included, fits in 64 bits.
_LONG = b"0" * 20
_SURROGATE = re.compile("[\ud800-\udfff]")


def loads(data: bytes | str) -> Any:
    """Exact for integers of any size; takes lone surrogates, NaN and Infinity. Raises ValueError."""
    if not has_huge_integer(data if isinstance(data, bytes) else data.encode(errors="replace")):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def has_huge_integer(data: bytes) -> bool:
    """Whether orjson might turn an integer into a float. It may say yes for digits in a string."""
    if _LONG[::4] not in data[::4].translate(_DIGITS):
        return False
    digits = data.translate(_DIGITS)
    return b" " + _LONG in digits or digits.startswith(_LONG)


def dumps(value: Any) -> bytes:
    """Compact UTF-8, always valid JSON. Raises TypeError for a value that has no spelling."""
    try:
        data = orjson.dumps(value, default=spell, option=orjson.OPT_PASSTHROUGH_DATETIME)
        # orjson writes NaN and the infinities as null.
        if b"null" not in data or not _has_non_finite(value):
            return data
    except TypeError:
        pass
    try:
        return _exact(value)
    except RecursionError:
        raise TypeError("it is nested too deeply, or holds itself") from None


def dumps_for_loads(value: Any) -> bytes:
    """For what `loads` gave, and is to give again: NaN stays a number, which no other reader may take."""
    return json.dumps(value).encode()


def spell(value: Any) -> Any:
    """What stands in JSON for a value of a type that JSON lacks."""
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return orjson.Fragment(f"{value:f}") if value.is_finite() else str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, dt.timedelta):
        nanoseconds = ((value.days * 86400 + value.seconds) * 10**6 + value.microseconds) * 1000
        seconds = Decimal(nanoseconds + getattr(value, "nanoseconds", 0)).scaleb(-9).normalize()
        return f"{'-' if seconds < 0 else ''}PT{abs(seconds):f}S"
    if isinstance(value, UUID | PurePath):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):
        # numpy gives nanosecond times as bare integers.
        return (value.astype(str) if getattr(getattr(value, "dtype", None), "kind", "") == "M" else value).tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _has_non_finite(value: Any) -> bool:
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, float):
        return not math.isfinite(value)
    elif not isinstance(value, list | tuple):
        return hasattr(value, "tolist") and _has_non_finite(value.tolist())
    return any(_has_non_finite(item) for item in value if item is not None and type(item) not in (str, int))


def _exact(value: Any) -> bytes:
    if value is None or isinstance(value, bool | orjson.Fragment):
        return orjson.dumps(value)
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, float):
        return orjson.dumps(float(value) if math.isfinite(value) else json.dumps(value))
    if isinstance(value, str):
        return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False)).encode()
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(_exact, value))
    if isinstance(value, dict):
        return b"{%b}" % b",".join([_key(key) + b":" + _exact(item) for key, item in value.items()])
    return _exact(spell(value))


def _key(key: Any) -> bytes:
    text = _exact(key)
    return text if text.startswith(b'"') else orjson.dumps(text.decode())
