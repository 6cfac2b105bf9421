"""What a step is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.data import Table
from rowmill.errors import RowmillError
from rowmill.steps.counts import Counts

RENAME = "Give the step another name."
CHEAP_MODEL = "cheap model"
"""The name of the step that asks it for a cascade, after that of the cascade's own step."""


class Step(ABC):
    name: str | None
    """None for the one model step of a job without `steps`."""
    kind: str
    """A table step's kind, or a model step's mode."""

    @property
    @abstractmethod
    def wanted_columns(self) -> list[str]:
        """The columns that it names, as the job spells them."""

    @property
    def added_names(self) -> list[str]:
        """The columns that it may add."""
        return []

    @abstractmethod
    def rehearse(self, table: Table) -> Table:
        """What it makes of a table with no rows, which shows its columns. Raises BadJob or InputRefused."""

    @abstractmethod
    def describe(self) -> str:
        """In one line."""


@dataclass(frozen=True)
class StepContext:
    """What a table step takes beside its own fields."""

    input_name: str
    scratch: Path
    find_tokenizer: Callable[[str | None], tuple[str, Path] | None]
    """The name and the file of the tokenizer that is named, or else of the next model's. None if that is not known."""

    def __getstate__(self) -> dict[str, object]:
        """`find_tokenizer` holds the whole job, and is of use only while a step is constructed."""
        return {"input_name": self.input_name, "scratch": self.scratch}


class TableStep(Step):
    """A step that asks no model."""

    name: str

    def __init__(self, name: str, settings: Any, context: StepContext) -> None:
        self.name = name
        self.kind = settings.kind
        self._context = context

    def rehearse(self, table: Table) -> Table:
        return self.apply(table)[0]

    @abstractmethod
    def apply(self, table: Table) -> tuple[Table, Counts]: ...


@contextmanager
def naming(step: str | None) -> Iterator[None]:
    """Puts the step's name before the message of an error that the block raises."""
    try:
        yield
    except RowmillError as error:
        if step:
            place = step if step == CHEAP_MODEL else f"step {step}"
            error.args = (f"{place}: {str(error).removeprefix(f'{step}: ')}",)
        raise
