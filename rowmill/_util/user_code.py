"""The functions that users hand in."""

import inspect
import traceback
from pathlib import Path
from typing import Any

from rowmill.errors import BadJob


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
    own = next((frame for frame in frames if not frame.filename.startswith(_ROWMILL)), frames[-1])
    return f"raised {type(error).__name__}: {error} ({Path(own.filename).name} line {own.lineno})"


_ROWMILL = f"{Path(__file__).parents[1]}/"
