"""A digest of a function that a Python caller gave: its code, and the values that the code refers to.

Source text would not do. In a notebook, `lambda frame: model.predict(frame)` reads the same after the model is fitted
again, and a file may have been edited since it was imported.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import logging
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rowmill.engines.python.source import is_in_a_library

log = logging.getLogger(__name__)

_PLAIN = (type(None), bool, int, float, bytes, tuple, list, dict, functools.partial)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

# A function may change what it refers to, as when it counts its calls or loads a model on first use. That is no edit.
_before_running: dict[str, str] = {}


def of(function: Any, *, reads_objects: bool) -> str:
    """Without `reads_objects`, any value but plain data and code counts only by its type."""
    digester = _Digester(reads_objects)
    digest = digester.digest(function)
    if digester.unread:
        log.warning(
            "model: the function uses a %s, whose state Rowmill cannot read. When that changes, change revision.",
            " and a ".join(sorted(digester.unread)),
        )
    return _before_running.get(digest, digest)


def keep(function: Any, digest: str, *, reads_objects: bool) -> None:
    """Notes that the function, as it is after a run, still has the digest that it had before."""
    _before_running[_Digester(reads_objects).digest(function)] = digest


class _Digester:
    """Pickle does the walking. What it would write by name, by address or in no fixed order is described here."""

    def __init__(self, reads_objects: bool) -> None:
        self._reads_objects = reads_objects
        self._seen: dict[int, Any] = {}
        self.unread: set[str] = set()

    def digest(self, value: Any) -> str:
        describe, found = self._describe, hashlib.sha256()

        class Pickler(pickle.Pickler):
            def persistent_id(self, obj: Any) -> bytes | None:
                described = describe(obj)
                return None if described is None else f":{described}".encode(errors="surrogatepass")

        try:
            Pickler(SimpleNamespace(write=found.update), protocol=4).dump(value)
        except Exception:  # An object's own pickling code may raise anything.
            self.unread.add(type(value).__name__)
            return type(value).__qualname__
        return found.hexdigest()

    def _describe(self, value: Any) -> str | None:
        if type(value) in _PLAIN:
            return None
        if type(value) is str:  # Pickle tells equal texts apart by whether they are one object.
            return f"str {value}"
        if isinstance(value, set | frozenset):
            return f"set {sorted(map(self.digest, value))}"
        if isinstance(value, CodeType):
            return self._all(value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable)
        if isinstance(value, MethodType):
            return self._all(value.__func__, value.__self__)
        if isinstance(value, FunctionType | type | ModuleType):
            return self._describe_code(value)
        if inspect.isroutine(value) and hasattr(value, "__wrapped__"):  # As functools.cache and staticmethod make.
            return self._all(value.__wrapped__)
        if isinstance(value, _LOCKS) or not self._reads_objects:
            return self._all(type(value))
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return f"tensor {value.dtype} {value.shape} {hashlib.sha256(content).hexdigest()}"
        return None

    def _describe_code(self, value: FunctionType | type | ModuleType) -> str:
        """The caller's own by what it says, and a library's by its name."""
        name = getattr(value, "__qualname__", value.__name__)
        if id(value) in self._seen:
            return name
        if _is_of_a_library(value):
            # A library's decorator may have the caller's function in it.
            return self._all(getattr(value, "__module__", None), name, vars(value).get("__wrapped__"))
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            return self._all(
                value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), *_referred_to(value)
            )
        if isinstance(value, ModuleType):
            return self._all(*(item for item in vars(value).items() if not item[0].startswith("__")))
        members = [(key, getattr(member, "fget", member)) for key, member in vars(value).items()]
        own = [(key, one) for key, one in members if not key.startswith(("__", "_abc_")) or inspect.isfunction(one)]
        return self._all(value.__bases__, *own)

    def _all(self, *values: Any) -> str:
        return " ".join(map(self.digest, values))


def _is_of_a_library(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
    else:
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        if module is None or module.__name__ == "__main__":
            return False
        file = getattr(module, "__file__", None) or "<frozen>"
    return file.startswith("<frozen") or is_in_a_library(file)


def _referred_to(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    code = function.__code__
    for name in sorted(set(_operands(code, "LOAD_GLOBAL", "LOAD_NAME")) & function.__globals__.keys()):
        yield function.__globals__[name]
    for name in sorted(set(_operands(code, "IMPORT_NAME"))):
        with suppress(ImportError, ValueError):  # The function may provide for a module that is not there.
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and spec.has_location and not is_in_a_library(str(spec.origin)):
                yield importlib.import_module(name)


def _operands(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _operands(constant, *operations)
