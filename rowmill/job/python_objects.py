"""The Python objects that a job may hold where a file has text: rows in memory, and functions.

The job's field gets a label, such as `<pandas DataFrame>`, so that manifests, flags and forms deal only with text.
"""

import os
from typing import Any


class PythonObject:
    """Not a dataclass: Prefect would search one that is passed to a task, and with it every row of a list."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.label = label_of(value)

    def __repr__(self) -> str:
        return self.label


def python_objects(fields: dict[str, Any]) -> dict[str, PythonObject]:
    """Those of a job's fields that hold such an object. What an input holds is judged when it is read."""
    objects = {name: fields[name] for name in ("prompt", "formatter", "model") if callable(fields.get(name))}
    if not isinstance(fields.get("input"), str | os.PathLike | bytes | int | float | None):
        objects["input"] = fields["input"]
    return {name: PythonObject(value) for name, value in objects.items()}


def label_of(value: Any) -> str:
    if callable(value):
        name = getattr(value, "__qualname__", type(value).__name__)
        return f"<function {name.rpartition('<locals>.')[2].strip('<>')}>"
    library = type(value).__module__.partition(".")[0]
    kind = type(value).__name__
    return f"<{kind}>" if library == "builtins" else f"<{library} {kind}>"
