"""Turns a row and its answer into the record that is published."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rowmill._util.user_code import describe_error, module_file, refuse_unfit_function, run_module
from rowmill.data import Table, from_records
from rowmill.errors import BadJob, RowmillError, did_you_mean
from rowmill.job.settings import OutputSettings
from rowmill.modes import Mode
from rowmill.modes.columns import added_columns
from rowmill.output import records
from rowmill.output.records import Formatter

_BUILT_IN: dict[str, Callable[..., Formatter | None]] = {
    "table": lambda mode: None,
    "request-response": records.request_response,
    "openai-batch": records.openai_batch,
    "infer-py": records.infer_py,
}


def load_formatter(settings: OutputSettings, mode: Mode | None) -> Formatter | None:
    """None for `table`, which is the input's columns followed by the added ones. Raises BadJob."""
    if mode is None:
        if settings.formatter != "table":
            raise BadJob(
                "formatter: it takes the answer of the last model step, and there is none, or collect has made lists "
                "of them. Use compute steps and select instead."
            )
        return None
    given, options = settings.formatter or mode.default_formatter, settings.formatter_options
    name = given if isinstance(given, str) else ""
    if name in _BUILT_IN:
        refuse_unfit_function("formatter", _BUILT_IN[name], ["mode"], options, "Correct formatter_options.", name)
        return _BUILT_IN[name](mode, **options)
    function = _users_function(given) if isinstance(given, str) else given
    remedy = "It is called as function(row, answer, **options)."
    refuse_unfit_function("formatter", function, ["row", "answer"], options, remedy, name)
    return lambda row, answer, failure: function(row, answer, **options)


def has_users_formatter(settings: OutputSettings) -> bool:
    return callable(settings.formatter) or (settings.formatter or "table") not in _BUILT_IN


def formatted(merged: Table, settings: OutputSettings, mode: Mode | None, folder: Path) -> Table:
    """The records to publish, one for each row."""
    formatter = load_formatter(settings, mode)
    if formatter is None or mode is None:
        return merged
    return from_records(_records(merged, mode, formatter), folder, parent=merged)


def _users_function(name: str) -> Any:
    module, _, function = name.rpartition(":")
    if not module:
        hint = did_you_mean(name, _BUILT_IN) or f" Name {', '.join(_BUILT_IN)}, or your own as module:function."
        raise BadJob(f"formatter: there is none called {name}.{hint}")
    try:
        loaded = _import(module)
    except (Exception, SystemExit) as error:  # Importing runs the user's code.
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        remedy = "Put its module beside the job file." if is_absent else "Fix its module."
        raise BadJob(f"formatter: cannot load {name}: {type(error).__name__}: {error}. {remedy}") from error
    if not callable(getattr(loaded, function, None)):
        hint = did_you_mean(function, dir(loaded)) or " Name one of its functions."
        raise BadJob(f"formatter: {module} has no function {function}.{hint}")
    return getattr(loaded, function)


def _import(module: str) -> Any:
    path = module_file(module)
    return run_module(path, f"_rowmill_formatter_{path.stem}") if path.is_file() else importlib.import_module(module)


def _records(merged: Table, mode: Mode, formatter: Formatter) -> Iterator[dict[str, Any]]:
    prefix = f"{mode.settings.output_column}_"
    first, *others = added_columns(mode).names
    short_names = {first: "output"} | {name: name.removeprefix(prefix) for name in others}
    for partition in merged.partitions():
        for index, row in enumerate(partition.records()):
            answer = {short: row.pop(name, None) for name, short in short_names.items()}
            try:
                record = formatter(row, answer, partition.failures.get(index))
            except (Exception, SystemExit) as error:  # The user's code.
                raise _failure(merged.place(partition.ids[index]), describe_error(error), answer) from error
            if not isinstance(record, dict):
                cause = f"returned {type(record).__name__}, not a dict"
                raise _failure(merged.place(partition.ids[index]), cause, answer)
            yield record


def _failure(place: str, cause: str, answer: dict[str, Any]) -> RowmillError:
    unanswered = f" This row has no answer, so its output is None: {answer['error']}." if answer.get("error") else ""
    return RowmillError(
        f"{place}: the formatter {cause}.{unanswered} "
        "Fix it and run again: the answers are stored, so none is paid for twice."
    )
