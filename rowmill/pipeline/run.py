"""A job with everything pinned down: the one small reference that every stage takes."""

import logging
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from rowmill._util.secrets import redact
from rowmill.engines import create_engine
from rowmill.engines.pinning import pin_model
from rowmill.job import Job
from rowmill.job.dates import dated, with_steady_store
from rowmill.modes import Mode, create_mode
from rowmill.output.targets import Targets
from rowmill.store import Index, ModelCache, Store
from rowmill.store.failures import FailureLog
from rowmill.store.tags import Tags
from rowmill.types import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    job: Job
    model: Model
    scratch: Path
    tag: str
    lineage: str
    """The name under which the store knows this output, its samples and, if it is dated, its other dates."""
    limit: int | None = None
    retry_invalid: bool = False
    read_only: bool = False

    @classmethod
    def prepare(
        cls,
        job: Job,
        scratch: Path,
        *,
        limit: int | None = None,
        fresh: bool = False,
        retry_invalid: bool = False,
        read_only: bool = False,
        when: datetime | None = None,
    ) -> "Run":
        """Raises BadJob for all that can be told without reading the input. `when` fills in `{date}`."""
        job.model_dump(mode="json")  # Shows its credentials to `redact`, which hides them from then on.
        lineage = Targets.of(with_steady_store(job)).name_in_store
        job = dated(job, when)
        targets = Targets.of(job)
        targets.refuse_overlap(job)
        store = Store(targets.store, read_only=read_only)
        store.create()
        tags = Tags(store, lineage)
        renew = fresh and not tags.unfinished
        model = pin_model(job, store, move=renew)
        create_engine(job, model)
        if renew:
            tags.renew()
        elif fresh:
            log.info("Resuming the last --fresh run, which has not published yet.")
        return cls(job, model, scratch, tags.current, lineage, limit, retry_invalid, read_only)

    def describe(self) -> str:
        model = self.model
        revision = f" at {model.revision[:12]}" if model.revision else ""
        where = f" ({', '.join(map(redact, self.job.urls))})" if self.job.url else ""
        plain = "" if model.chat or self.job.mode != "generate" else ", without a chat template"
        return f"Engine: {model.engine}{where}. Model: {model.name or 'not named'}{revision}{plain}."

    @property
    def targets(self) -> Targets:
        targets = Targets.of(self.job)
        return targets if self.limit is None else targets.variant("sample")

    @property
    def store(self) -> Store:
        return Store(self.targets.store, read_only=self.read_only)

    @property
    def cache(self) -> ModelCache:
        return self.store.cache(self.model)

    @property
    def index(self) -> Index:
        return Index(self.cache, self.scratch / "index")

    @property
    def failures(self) -> FailureLog:
        return FailureLog(self.folder("failures"))

    @property
    def claimant(self) -> str:
        return self.lineage if self.limit is None else f"{self.lineage}.sample"

    def folder(self, name: str) -> Path:
        """A stage's own part of the scratch folder."""
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name

    def mode(self, schema: pa.Schema) -> Mode:
        return create_mode(self.job, self.model, schema, self.folder("mode"))
