"""What the engine needs of a loaded model, whatever the mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import RowError
from rowmill.types import Answer, Request

if TYPE_CHECKING:
    from rowmill.engines.transformers.checkpoint import Checkpoint


@dataclass(slots=True, eq=False)
class Row:
    """One line of a batch. A request for n samples makes n of them."""

    length: int
    """The tokens that it may come to hold, with its answer."""
    prompt: Any
    seed: int | None = None


Early = Callable[[Row, Answer], None]


class Runner(ABC):
    """`prepare` runs in one thread and `run` in another, so that the device does not wait for the tokenizer."""

    checkpoint: "Checkpoint"

    @abstractmethod
    def tokens_that_fit(self) -> int:
        """A cautious estimate of the largest batch that the device's free memory holds."""

    @abstractmethod
    def limits(self) -> BatchLimits:
        """The batches that suit this model on this device."""

    @abstractmethod
    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]: ...

    @abstractmethod
    def run(self, rows: list[Row], early: Early) -> Sequence[Answer | RowError]:
        """A result for each row. One that is ready before the rest is also handed to `early`."""

    def rehearse(self, rows: list[Row]) -> None:
        """Takes as much memory as these rows can."""
        self.run(rows, lambda row, answer: None)
