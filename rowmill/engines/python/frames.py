"""A row as a request's body, bodies as the frame that a function takes, and what it returns as replies."""

import base64
import datetime as dt
import json
from collections.abc import Callable, Iterable, Mapping, Set
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from uuid import UUID

from rowmill._util import jsontext
from rowmill.data.memory.python_values import Unreadable, plain_cell
from rowmill.errors import RowError
from rowmill.types import JsonOutput, Reply

if TYPE_CHECKING:
    import pandas as pd

# A value of a type that JSON lacks is written as {_TYPED: [its type's name, text, ...]}. It is part of the key.
_TYPED = "rowmill:type"


def _typed(value: Any) -> dict[str, list[Any]]:
    if isinstance(value, dt.datetime):
        parts = ["datetime", value.isoformat(), getattr(value.tzinfo, "key", None)]
    elif isinstance(value, Decimal):
        parts = ["Decimal", str(value)]
    elif isinstance(value, dt.timedelta):
        parts = ["timedelta", jsontext.spell(value)]
    else:
        parts = [type(value).__name__, jsontext.spell(value)]
    return {_TYPED: parts}


_encode = json.JSONEncoder(separators=(",", ":"), default=_typed).encode


def to_body(values: dict[str, Any]) -> bytes:
    return _encode(values).encode()


def _untyped(fields: dict[str, Any]) -> Any:
    import pandas as pd

    if _TYPED not in fields:
        return fields
    readers: dict[str, Callable[..., Any]] = {
        "datetime": lambda text, zone: pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text),
        "date": dt.date.fromisoformat,
        "time": dt.time.fromisoformat,
        "timedelta": pd.Timedelta,
        "bytes": base64.b64decode,
        "Decimal": Decimal,
        "UUID": UUID,
    }
    name, *parts = fields[_TYPED]
    return readers[name](*parts) if name in readers else parts[0]


def to_frame(bodies: list[bytes]) -> "pd.DataFrame":
    import pandas as pd

    text = b"[%b]" % b",".join(bodies)
    rows = json.loads(text, object_hook=_untyped if _TYPED.encode() in text else None)
    columns: dict[str, Any] = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        # Beside a missing value, pandas would turn 7 into 7.0.
        is_nullable = set(map(type, values)) in ({int, type(None)}, {bool, type(None)})
        columns[name] = pd.array(values) if is_nullable else pd.Series(values)
    return pd.DataFrame(columns)


def values_of(returned: Any, rows: int) -> list[Any]:
    """One for each row. Several columns give a dict for each. Raises RowError."""
    import pandas as pd

    if isinstance(returned, Mapping):
        columns = {name: list(column) if type(column) is tuple else column for name, column in returned.items()}
        returned = pd.DataFrame({name: values_of(column, rows) for name, column in columns.items()}, dtype=object)
    if isinstance(returned, pd.Series | pd.DataFrame):
        # It may have been sorted. An index with a name is that of set_index or groupby, whatever its numbers.
        if any(returned.index.names) or set(returned.index) - set(range(rows)):
            remedy = "Keep the frame's index, or return a list in the frame's order"
            raise RowError("function", f"returned a {type(returned).__name__} with another index. {remedy}")
        if not returned.index.is_unique or not returned.axes[-1].is_unique:
            raise RowError("function", "returned two rows or two columns of one name. Give each its own")
        returned = returned.sort_index()
        returned = returned.to_dict("records") if isinstance(returned, pd.DataFrame) else returned.tolist()
    for method in ("to_pylist", "tolist"):  # Arrow's arrays, and NumPy's and torch's.
        returned = getattr(returned, method)() if hasattr(returned, method) else returned
    # A tuple is most likely several columns, as in `return labels, scores`.
    if isinstance(returned, str | bytes | Set | tuple) or not isinstance(returned, Iterable):
        remedy = "Return a list with a value for each row, or a dict of such lists"
        raise RowError("function", f"returned one value of type {type(returned).__name__}. {remedy}")
    values = list(returned)
    if len(values) != rows:
        raise RowError("function", f"returned {len(values):,} values for a frame of {rows:,}. Return one for each row")
    return values


def to_reply(value: Any) -> Reply | RowError:
    try:
        return Reply(JsonOutput(json.dumps(plain_cell(value, is_used=True), default=_as_json).encode()))
    except (Unreadable, TypeError, ValueError) as error:
        remedy = "Return text, numbers, lists and dicts"
        return RowError("function", f"returned a value that cannot be stored: {error}. {remedy}")


def _as_json(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else jsontext.spell(value)
