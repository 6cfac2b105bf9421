"""Turns a row and its answer into the record that is published."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rowmill import datasets
from rowmill.datasets import Snapshot
from rowmill.errors import BadJob, RowmillError, did_you_mean
from rowmill.loading import load
from rowmill.modes import Mode
from rowmill.output.columns import added_columns

Formatter = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]
"""From the row, and the added columns as `output`, `error`, `finish_reason` and so on, to one record."""

_BUILT_IN: dict[str, str | None] = {"table": None}


def load_formatter(mode: Mode) -> Formatter | None:
    """None for `table`, which is the input's columns followed by the added ones. Raises BadJob."""
    name = mode.job.formatter or mode.formatter
    if name in _BUILT_IN:
        reference = _BUILT_IN[name]
        return load(reference)(mode) if reference else None
    module, _, function = name.rpartition(":")
    if not module:
        hint = did_you_mean(name, _BUILT_IN) or f" Name {', '.join(_BUILT_IN)}, or your own as module:function."
        raise BadJob(f"formatter: there is none called {name}.{hint}")
    try:
        return getattr(_import(module), function)
    except Exception as error:  # Importing runs the user's code.
        raise BadJob(f"formatter: cannot load {name}: {error}. Put its module beside the job file.") from error


def _import(module: str) -> Any:
    path = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    spec = importlib.util.spec_from_file_location(f"_rowmill_formatter_{path.stem}", path) if path.exists() else None
    if spec is None or spec.loader is None:
        return importlib.import_module(module)
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))
    try:
        spec.loader.exec_module(loaded)
    finally:
        sys.path.pop()
    return loaded


def formatted(merged: Snapshot, mode: Mode, folder: Path) -> Snapshot:
    formatter = load_formatter(mode)
    return merged if formatter is None else datasets.from_records(_records(merged, mode, formatter), folder)


def _records(merged: Snapshot, mode: Mode, formatter: Formatter) -> Iterator[dict[str, Any]]:
    prefix = f"{mode.job.output_column}_"
    first, *others = added_columns(mode.job, mode).names
    names = {first: "output"} | {name: name.removeprefix(prefix) for name in others}
    for batch in merged.batches():
        for number, row in enumerate(batch.records(), batch.start):
            answer = {short: row.pop(name, None) for name, short in names.items()}
            try:
                record = formatter(row, answer)
                if not isinstance(record, dict):
                    raise TypeError(f"it returned {type(record).__name__}, not a dict")
            except Exception as error:  # The user's code.
                raise RowmillError(
                    f"{merged.place(number)}: the formatter raised {type(error).__name__}: {error}. "
                    "Fix it and run again: the answers are stored, so that asks for none."
                ) from error
            yield record
