"""A function's module while it is imported, with whatever model it holds."""

import gc
import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rowmill._util.user_code import describe_error, forget_imports, importing_from, refuse_unfit_function, run_module
from rowmill.engines.python.source import Source
from rowmill.errors import BadJob, did_you_mean


class Loaded:
    def __init__(self, source: Source | None) -> None:
        """None stands for a function that the caller gave, which has nothing to import. Raises BadJob."""
        self._source = source
        self._module = None
        try:
            if source and source.installed_as:
                self._module = importlib.import_module(source.installed_as)
            elif source:
                forget_imports()  # Its helpers may have been edited since an earlier run imported them.
                self._module = run_module(source.path, f"_rowmill_model_{source.path.stem}")
        except (Exception, SystemExit) as error:  # Importing runs the user's code.
            raise BadJob(f"model: importing {source and source.path} {describe_error(error)}. Fix it.") from error

    @staticmethod
    def refuse_unfit(function: Any) -> None:
        refuse_unfit_function("model", function, ["frame"], {}, "It is called as function(frame), with a DataFrame.")

    def function(self, name: str) -> Any:
        """`name` may be dotted, as in `classifier.predict`. Raises BadJob."""
        found = self._module
        for part in name.split("."):
            if not hasattr(found, part):
                hint = did_you_mean(part, dir(found)) or " Name a function of the module."
                raise BadJob(f"model: there is no {name}.{hint}")
            found = getattr(found, part)
        if not callable(found):
            raise BadJob(f"model: {name} is a {type(found).__name__}, which cannot be called. Name a function.")
        self.refuse_unfit(found)
        return found

    def importing(self) -> AbstractContextManager[None]:
        """Within the block, the function can import the modules beside its own."""
        source = self._source
        return importing_from(source.path.parent) if source and not source.installed_as else nullcontext()

    def unload(self) -> None:
        """Frees the device of what only the module holds."""
        if self._module and self._source and not self._source.installed_as:
            sys.modules.pop(self._module.__name__, None)
            self._module = None
            forget_imports()
            gc.collect()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
