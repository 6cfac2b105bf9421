"""Imports by name, so that a table of back ends loads only the one that a job uses."""

from importlib import import_module
from typing import Any


def load(reference: str) -> Any:
    """The object that `module:name` stands for."""
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)
