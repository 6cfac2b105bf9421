"""What the stages tell of a run as it goes. The manifest, the log, progress bars and the Prefect UI all listen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from rowmill.executors import Progress
from rowmill.output.publish import WrittenOutput
from rowmill.plan import Plan
from rowmill.report.report_data import ReportData
from rowmill.report.spread import Spread
from rowmill.report.survey import Survey
from rowmill.steps import ModelStep, Step
from rowmill.steps.cascade import CascadeStep
from rowmill.steps.counts import Counts
from rowmill.validation import Verdict


@dataclass(frozen=True)
class StageStarted:
    name: str
    step: str | None = None


@dataclass(frozen=True)
class StageFinished:
    name: str
    seconds: float


@dataclass(frozen=True)
class InputRead:
    path: str
    files: int
    sha256: str
    version: str | int | None = None
    """A Delta table's, or a Hub dataset's commit."""


@dataclass(frozen=True)
class Checked:
    side: Literal["input", "output"]
    verdict: Verdict


@dataclass(frozen=True)
class Planned:
    plan: Plan
    step: ModelStep


@dataclass(frozen=True)
class PartPlanned:
    """A cascade has drawn its sample, or knows what is left for its main model."""

    plan: Plan
    step: CascadeStep


@dataclass(frozen=True)
class InferenceEnded:
    """Also when it was stopped."""

    plan: Plan
    progress: Progress
    cluster: dict[str, int] | None
    cached_chunks: int | None
    """None unless every chunk ended."""
    step: ModelStep


@dataclass(frozen=True)
class StepFinished:
    step: Step
    rows_in: int
    rows_out: int
    counts: Counts
    spreads: Sequence[Spread] = ()


@dataclass(frozen=True)
class Assembled:
    """The last step has given its table."""

    rows: int
    failures: Counts | None
    """In a job with steps: its rows in which anything failed, and the errors of those that came in failed."""
    metrics: dict[str, Any]
    survey: Survey


@dataclass(frozen=True)
class OutputWritten:
    output: WrittenOutput
    neutralised_cells: int
    seconds: float


@dataclass(frozen=True)
class RunEnded:
    report: ReportData
    report_url: str | None
    """None when the page could not be written."""


Event = (
    StageStarted
    | StageFinished
    | InputRead
    | Checked
    | Planned
    | PartPlanned
    | Progress
    | InferenceEnded
    | StepFinished
    | Assembled
    | OutputWritten
    | RunEnded
)
Listener = Callable[[Event], None]

_listeners: ContextVar[Sequence[Listener]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """For the runs that start inside the block. Progress comes on the event loop, so a listener must not block."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def unheard() -> Iterator[None]:
    """A run that a user's function starts inside another run must not reach that run's listeners."""
    token = _listeners.set(())
    try:
        yield
    finally:
        _listeners.reset(token)


def on_progress(show: Callable[[Progress], None]) -> Listener:
    return lambda event: show(event) if isinstance(event, Progress) else None


def emit(event: Event) -> None:
    for listener in _listeners.get():
        listener(event)
