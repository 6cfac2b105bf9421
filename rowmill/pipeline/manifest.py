"""The manifest: what ran and what came of it. docs/running.md lists its keys."""

import json
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from rowmill.output.publish import WrittenOutput
from rowmill.pipeline import events
from rowmill.steps.cascade.outcome import Outcome
from rowmill.steps.counts import ErrorGroup, RowCounts, TokenCounts
from rowmill.validation import CheckResult

FORMAT = 1
_PACKAGES = ("rowmill", "prefect", "great-expectations", "pyarrow", "duckdb")
# Any other section without a value is left out: its stage was not reached, or it does not apply.
_NULLABLE = ("limit", "report", "output")

Status = Literal["published", "finished", "refused", "rejected", "failed", "stopped", "partial", "pending"]
"""`finished` is for a run from Python that has no output to publish, `partial` for an export, and `pending` for a run
that does not wait for a provider's batches."""


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class ModelInfo:
    name: str | None
    revision: str | None
    engine: str | None
    """None when no step asks a model."""


@dataclass(frozen=True)
class StoreInfo:
    path: str
    tag: str


@dataclass(frozen=True)
class ServerInfo:
    urls: tuple[str, ...]
    model_roots: tuple[str, ...]
    answers: int


@dataclass(frozen=True)
class FlowRunInfo:
    id: str
    name: str


@dataclass(frozen=True)
class RequestCounts:
    distinct: int
    asked: int
    retries: int


@dataclass(frozen=True)
class ChunkCounts:
    total: int
    cached: int


@dataclass(frozen=True)
class Cost:
    """At the job's prices."""

    total: float = 0
    input: float = 0
    output: float = 0
    earlier: float = 0
    """Of the batches that earlier runs collected, since the job last finished."""


@dataclass(frozen=True)
class Adaptation:
    model: str | None
    option: str
    change: str


@dataclass(frozen=True)
class StepInfo:
    name: str
    kind: str
    """A table step's kind, or a model step's mode."""
    rows_in: int
    rows_out: int
    skipped: int
    failed: int
    cached: int
    inferred: int
    spared: int
    empty: int
    unanswered: int
    model: ModelInfo | None
    loaded_model: bool
    """Whether it had to load its model."""
    tokens: TokenCounts


@dataclass(kw_only=True)
class Manifest:
    status: Status | None = None
    finished_at: str | None = None
    format: int = FORMAT
    started_at: str = field(default_factory=_now)
    job: dict[str, Any]
    limit: int | None
    model: ModelInfo
    store: StoreInfo
    versions: dict[str, str]
    flow_run: FlowRunInfo | None = None
    report: str | None = None
    input: events.InputRead | None = None
    timings: dict[str, float] = field(default_factory=dict)
    checks: dict[str, tuple[CheckResult, ...]] = field(default_factory=dict)
    requests: RequestCounts | None = None
    answered_by: list[ServerInfo] | None = None
    cluster: dict[str, int] | None = None
    chunks: ChunkCounts | None = None
    steps: list[StepInfo] = field(default_factory=list)
    cascades: dict[str, Outcome] | None = None
    """By the column of their labels."""
    metrics: dict[str, Any] | None = None
    rows: RowCounts | None = None
    unanswered: int | None = None
    """The rows of an export that still lack an answer."""
    tokens: TokenCounts | None = None
    cost: Cost | None = None
    adapted: list[Adaptation] | None = None
    errors: dict[str, ErrorGroup] | None = None
    output: WrittenOutput | None = None
    neutralised_cells: int = 0
    """It is written under `output`."""

    def ended(self, status: Status) -> "Manifest":
        now = _now()
        seconds = (datetime.fromisoformat(now) - datetime.fromisoformat(self.started_at)).total_seconds()
        return replace(self, status=status, finished_at=now, timings=self.timings | {"total": seconds})

    def to_dict(self) -> dict[str, Any]:
        """As it reads back from its JSON file."""
        sections = {name: value for name, value in asdict(self).items() if value is not None or name in _NULLABLE}
        for counts in (sections.get("tokens"), *(step["tokens"] for step in sections["steps"])):
            _drop_zeros(counts, "cached", "reasoning")
        _drop_zeros(sections.get("rows"), "spared")
        if cost := sections.get("cost"):
            sections["cost"] = {name: round(amount, 9) for name, amount in cost.items()}
        neutralised = sections.pop("neutralised_cells")
        if output := sections["output"]:
            output["neutralised_cells"] = neutralised
        for section, name in (("input", "version"), ("output", "version"), ("output", "parts")):
            if sections.get(section) and sections[section][name] is None:
                del sections[section][name]
        return json.loads(json.dumps(sections))


def _drop_zeros(counts: dict[str, int] | None, *names: str) -> None:
    """For the counts that most jobs and engines do not have."""
    for name in names:
        if counts and not counts[name]:
            del counts[name]


def versions(engine_packages: Iterable[str]) -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": sys.platform}
    for package in (*_PACKAGES, *engine_packages):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
