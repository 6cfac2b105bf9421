"""Pickles the user's functions for nodes that do not have their files."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

import cloudpickle

from rowmill.engines.python.source import is_in_a_library

_lock = threading.Lock()


def dumps(value: object, dump: Callable[[object], bytes] = cloudpickle.dumps) -> bytes:
    """Code from the user's own modules goes by value, as a notebook's does. Read it with `pickle.loads`."""
    with _lock:
        try:
            with ExitStack() as registered:
                for module in _own_modules():
                    cloudpickle.register_pickle_by_value(module)
                    registered.callback(cloudpickle.unregister_pickle_by_value, module)
                return dump(value)
        except Exception:  # It uses something like a lock or a connection, so each node must import the module.
            return dump(value)


def _own_modules() -> list[ModuleType]:
    left_alone = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and module.__name__ == name not in left_alone
        and name.partition(".")[0] not in ("rowmill", *sys.stdlib_module_names)
        and (file := str(vars(module).get("__file__"))).endswith(".py")
        and not is_in_a_library(file)
    ]
