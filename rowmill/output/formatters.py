"""Turns a row and its answer into the record that is published."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rowmill import data as datasets
from rowmill.data import Table
from rowmill.errors import BadJob, RowmillError, did_you_mean
from rowmill.modes import Mode
from rowmill.output import records
from rowmill.output.columns import added_columns
from rowmill.output.records import Formatter

_BUILT_IN: dict[str, Callable[..., Formatter | None]] = {
    "table": lambda mode: None,
    "request-response": records.request_response,
    "openai-batch": records.openai_batch,
    "infer-py": records.infer_py,
}


def load_formatter(mode: Mode) -> Formatter | None:
    """None for `table`, which is the input's columns followed by the added ones. Raises BadJob."""
    name, options = mode.job.formatter or mode.formatter, mode.job.formatter_options
    if name in _BUILT_IN:
        _refuse_unfit(name, _BUILT_IN[name], ["mode"], options, "Correct formatter_options.")
        return _BUILT_IN[name](mode, **options)
    function = _users_function(name)
    _refuse_unfit(name, function, ["row", "answer"], options, "It is called as function(row, answer, **options).")
    return partial(function, **options)


def formatted(merged: Table, mode: Mode, folder: Path) -> Table:
    formatter = load_formatter(mode)
    return merged if formatter is None else datasets.from_records(_records(merged, mode, formatter), folder)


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
    if inspect.iscoroutinefunction(getattr(loaded, function)):
        raise BadJob(f"formatter: {name} is async. Make it a plain function.")
    return getattr(loaded, function)


def _refuse_unfit(name: str, function: Any, arguments: list[str], options: dict[str, Any], remedy: str) -> None:
    """Otherwise the mistake would show only after the model has answered every row."""
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise BadJob(f"formatter: {name} does not take its arguments: {error}. {remedy}") from None
    except ValueError:  # Some compiled functions have no signature.
        pass


def _import(module: str) -> Any:
    path = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    if not path.is_file():
        return importlib.import_module(module)
    name = f"_rowmill_formatter_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec is not None
    loaded = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(folder := str(path.absolute().parent))
    try:
        # From its source: cached bytecode misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), str(path.absolute()), "exec", dont_inherit=True), loaded.__dict__)
    finally:
        sys.path.remove(folder)
    return loaded


def _records(merged: Table, mode: Mode, formatter: Formatter) -> Iterator[dict[str, Any]]:
    prefix = f"{mode.job.output_column}_"
    first, *others = added_columns(mode.job, mode).names
    names = {first: "output"} | {name: name.removeprefix(prefix) for name in others}
    for batch in merged.partitions():
        for number, row in enumerate(batch.records(), batch.start):
            answer = {short: row.pop(name, None) for name, short in names.items()}
            try:
                record = formatter(row, answer)
            except (Exception, SystemExit) as error:  # The user's code.
                frame = traceback.extract_tb(error.__traceback__)[:2][-1]
                cause = f"raised {type(error).__name__}: {error} ({Path(frame.filename).name} line {frame.lineno})"
                raise _failure(merged.place(number), cause, answer) from error
            if not isinstance(record, dict):
                raise _failure(merged.place(number), f"returned {type(record).__name__}, not a dict", answer)
            yield record


def _failure(place: str, cause: str, answer: dict[str, Any]) -> RowmillError:
    unanswered = f" This row has no answer, so its output is None: {answer['error']}." if answer.get("error") else ""
    return RowmillError(
        f"{place}: the formatter {cause}.{unanswered} "
        "Fix it and run again: the answers are stored, so none is paid for twice."
    )
