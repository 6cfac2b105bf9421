"""What an engine is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from rowmill.job import Job
from rowmill.store import Store
from rowmill.types import Answer, Model, Request


class Engine(ABC):
    """A running model. Safe to call from many tasks at once.

    Constructing one is cheap: it imports and starts nothing, and raises BadJob for an option that it cannot honour.
    Entering it loads the model, and raises BadJob for a missing extra or EngineDown with the cause.
    """

    modes: ClassVar[tuple[str, ...]]
    loads_weights: ClassVar[bool] = False
    """Whether `model` is a hub name or a folder, and not a server's name for something."""
    harmless_options: ClassVar[frozenset[str]] = frozenset()
    """The engine options that cannot change an answer. All others are part of the key."""

    concurrency = 256
    """How many requests in flight keep it busy, unless the job says otherwise. Read after entering."""

    def __init__(self, job: Job, model: Model) -> None:
        self.job = job
        self.model = model

    @classmethod
    def look_up(cls, job: Job, store: Store) -> dict[str, Any]:
        """What a mode must know of a server's model before it can make requests. Raises BadJob or EngineDown."""
        return {}

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(self, *exc_info: object) -> None:
        """Returns within seconds, also when requests were cancelled in flight."""

    @abstractmethod
    async def infer(self, request: Request) -> Answer:
        """Raises RowError, RetryLater or EngineDown; nothing else."""
