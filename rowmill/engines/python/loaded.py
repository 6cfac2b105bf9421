"""A function's module while it is imported, with whatever model it holds."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from rowmill._util.user_code import describe_error, refuse_unfit_function
from rowmill.engines.python.source import Source
from rowmill.errors import BadJob, did_you_mean


class Loaded:
    """The user's own modules are imported anew, and apart from the caller's.

    Those that a notebook imported earlier may be older than their files, which are what the key is made from.
    """

    def __init__(self, source: Source | None) -> None:
        """None stands for a function that the caller gave, which has nothing to import. Raises BadJob."""
        self._root = str(source.root) if source else ""
        own = source and not source.is_a_library
        self._packages = (
            {source.module_of(file).partition(".")[0] for file in source.files} if source and own else set()
        )
        self._modules: dict[str, ModuleType] = {}
        self._module: ModuleType | None = None
        if source is None:
            return
        if own and source.module.partition(".")[0] in sys.stdlib_module_names:
            raise BadJob(f"model: Python has a module {source.module} of its own. Rename {source.path.name}.")
        importlib.invalidate_caches()
        try:
            with self.importing():
                self._module = importlib.import_module(source.module)
        except (Exception, SystemExit) as error:  # Importing runs the user's code.
            raise BadJob(f"model: importing {source.path} {describe_error(error)}. Fix it.") from error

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

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Within the block, the names of the user's own modules mean these copies of them."""
        if not self._packages:
            yield
            return
        callers = self._take_modules()
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        sys.path.append(self._root)  # For those that no import statement names, such as a pickled model's.
        try:
            yield
        finally:
            sys.path.remove(self._root)
            sys.meta_path.remove(self)
            self._modules = self._take_modules()
            sys.modules.update(callers)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Python's import system calls this."""
        if name.partition(".")[0] not in self._packages:
            return None
        spec = PathFinder.find_spec(name, path or [self._root])
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, spec.loader.path)
        return spec

    def unload(self) -> None:
        """Frees the device of what only the user's own modules hold."""
        if self._modules:
            self._module, self._modules = None, {}
            gc.collect()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _take_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._packages}


class _FromSource(SourceFileLoader):
    """Cached bytecode misses an edit of the same length within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)
