"""What the engine needs of a loaded model, whatever the mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.types import Model, Reply, Request

if TYPE_CHECKING:
    from rowmill.engines.transformers.checkpoint import Checkpoint


@dataclass(slots=True, eq=False)
class Row:
    """One line of a batch. A request for n samples makes n of them."""

    length: int
    """The tokens that it may come to hold, with its answer."""
    prompt: Any
    seed: int | None = None


OnReply = Callable[[Row, Reply], None]


class Runner(ABC):
    """Lives for one run. Its checkpoint may have served earlier runs, and may serve later ones.

    `prepare` runs in one thread and `run` in another, so that the device does not wait for the tokenizer.
    """

    def __init__(
        self, checkpoint: "Checkpoint", requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        self.checkpoint = checkpoint
        self.requests = requests

    @classmethod
    def for_model(cls, model: Model) -> type["Runner"]:
        """The class that is to load and run this model."""
        return cls

    @classmethod
    @abstractmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> "Checkpoint":
        """Loads the weights. They may depend only on what is in the key under which `Session` keeps them warm."""

    @abstractmethod
    def tokens_that_fit(self) -> int:
        """A cautious estimate of the largest batch that the device's free memory holds."""

    @abstractmethod
    def limits(self) -> BatchLimits:
        """The batches that suit this model on this device."""

    @abstractmethod
    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]: ...

    @abstractmethod
    def run(self, rows: list[Row], on_reply: OnReply) -> Sequence[Reply | RowError]:
        """A result for each row. One that is ready before the rest is also handed to `on_reply`."""

    def run_worst_case(self, rows: list[Row]) -> None:
        """Takes as much memory as these rows can."""
        self.run(rows, lambda row, reply: None)
