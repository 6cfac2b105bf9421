"""What a process on a node takes over from the driver."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Self

from rowmill._util import secrets
from rowmill.errors import BadJob

# A worker's process is Rowmill's own, and keeps the driver's secrets hidden for as long as it lives.
_until_exit = ExitStack()


@dataclass(frozen=True)
class WorkerContext:
    """It holds secrets, so it travels only as a call's argument: Ray records environments and actors' arguments."""

    variables: dict[str, str] = field(repr=False)
    prefect_blocks: dict[str, str] = field(repr=False)
    hidden: frozenset[str] = field(repr=False)
    version: str
    working_folder: str
    log_level: int

    @classmethod
    def of(cls, variables: Iterable[str], named: Mapping[str, Any]) -> Self:
        """Forwards those of the variables that are set, and what `env:` and `block:` refer to in `named`."""
        names = {*variables, *secrets.references(dict(named), "env")}
        return cls(
            variables={name: value for name, value in os.environ.items() if name in names},
            prefect_blocks={name: secrets.reveal(f"block:{name}") for name in secrets.references(dict(named), "block")},
            hidden=secrets.hidden_values(),
            version=version("rowmill"),
            working_folder=os.getcwd(),
            log_level=logging.getLogger("rowmill").getEffectiveLevel(),
        )

    def adopt(self) -> None:
        """Makes this process stand in for the driver, or raises BadJob.

        Unpickle a Location only after this: a bucket's client may read the variables as it is made.
        """
        if version("rowmill") != self.version:
            raise BadJob(f"It has Rowmill {version('rowmill')}, not {self.version}. Install the same on every node.")
        os.environ.update(self.variables)
        _until_exit.enter_context(secrets.hiding([*self.hidden, *self.variables.values()], self.prefect_blocks))
        with suppress(OSError):  # For relative paths in the job.
            os.chdir(self.working_folder)
        logging.getLogger("rowmill").setLevel(self.log_level)
