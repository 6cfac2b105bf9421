"""The functions that users hand in."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rowmill.errors import BadJob

_NOT_THE_USERS = (f"{Path(__file__).parents[1]}/", importlib.__file__, "<frozen importlib")

# The top-level modules that were found only through `importing_from`, each with its folder.
_imported_from: dict[str, Path] = {}


def refuse_unfit_function(
    field: str, function: Any, arguments: list[str], options: dict[str, Any], remedy: str, name: str = ""
) -> None:
    """Raises BadJob unless it can be called so. Otherwise the mistake might show only after the model has run."""
    name = name or getattr(function, "__name__", "the function")
    if inspect.iscoroutinefunction(function):
        raise BadJob(f"{field}: {name} is async. Make it a plain function.")
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise BadJob(f"{field}: {name} does not take its arguments: {error}. {remedy}") from None
    except ValueError:  # Some compiled functions have no signature.
        pass


def describe_error(error: BaseException) -> str:
    """What a user's function raised, and on which of its lines."""
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)), frames[-1])
    return f"raised {type(error).__name__}: {error} ({Path(own.filename).name} line {own.lineno})"


def module_file(module: str) -> Path:
    """Where the module of a `module:function` would be, if it is a file that the job names and is not installed."""
    return Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py").absolute()


def run_module(path: Path, name: str) -> ModuleType:
    """Imports the file anew, under this name. Raises whatever its code raises."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with importing_from(path.parent):
        # From its source: cached bytecode misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), module.__dict__)
    return module


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Within the block, the folder's modules can be imported. Two jobs' folders may each have a `helper.py`."""
    for name, origin in list(_imported_from.items()):
        if origin != folder:
            del _imported_from[name]
            for stale in [module for module in list(sys.modules) if module.partition(".")[0] == name]:
                del sys.modules[stale]
    is_on_path = folder in [Path(entry).absolute() for entry in sys.path]
    before = set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if not is_on_path:
            new = sys.modules.keys() - before
            _imported_from.update({name: folder for name in new if _is_in(folder, name)})


def _is_in(folder: Path, name: str) -> bool:
    spec = None if "." in name else getattr(sys.modules[name], "__spec__", None)
    if spec is None:
        return False
    return spec.origin == str(folder / f"{name}.py") or str(folder / name) in (spec.submodule_search_locations or ())
