"""Sets a job up to run: pins its model, opens its store, and cuts it into what each stage takes."""

import posixpath
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rowmill._util import secrets
from rowmill._util.files import Location
from rowmill._util.scratch import scratch_folder
from rowmill.cluster import Workers
from rowmill.errors import ScratchError, StorageError
from rowmill.job import split
from rowmill.job.dates import dated, with_steady_store
from rowmill.job.job import Job
from rowmill.job.settings import CheckSettings, InputSettings
from rowmill.job.steps import model_jobs
from rowmill.output.destination import Destination
from rowmill.output.formatters import has_users_formatter
from rowmill.output.targets import STORE, Targets
from rowmill.pipeline.assembly import Assembly
from rowmill.pipeline.manifest import Manifest, ModelInfo, StoreInfo, versions
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.placement import cluster_workers, stages_fit_a_cluster
from rowmill.pipeline.recorder import Recorder
from rowmill.pipeline.step_builder import StepBuilder
from rowmill.report.page import REPORT
from rowmill.steps import ModelStep, Step, TableStep
from rowmill.steps.base import naming
from rowmill.store import Store
from rowmill.store.store import digest_of
from rowmill.store.tags import Tags
from rowmill.validation import preload


@dataclass(frozen=True)
class Run:
    """The stages' arguments. No stage takes it whole."""

    input: InputSettings
    limit: int | None
    checks: CheckSettings
    wanted_columns: list[str]
    """The input's columns that the job names, as it spells them."""
    where: TableStep | None
    steps: list[ModelStep | TableStep]
    assembly: Assembly
    destination: Destination
    recorder: Recorder
    scratch: Path
    workers: Workers | None = None
    """Set if the stages run on the job's cluster."""

    @property
    def has_steps(self) -> bool:
        """If not, the job itself is the one model step."""
        return self.steps[0].name is not None


@contextmanager
def open_run(
    job: Job,
    options: RunOptions,
    *,
    prefect_blocks: Mapping[str, str] | None = None,
    keep_scratch: ExitStack | None = None,
) -> Iterator[Run]:
    """Raises BadJob for all that can be told without reading the input. The job's secrets are hidden while it lasts.

    The scratch folder, which holds the run's tables, lasts as long too, or as long as `keep_scratch`.
    """
    preload(split.check_settings(job))
    with secrets.hiding(split.credentials(job), prefect_blocks), ExitStack() as stack:
        try:
            scratch = (stack if keep_scratch is None else keep_scratch).enter_context(scratch_folder(job.scratch))
        except OSError as error:
            raise StorageError(f"scratch: {error}. Set scratch to a folder that can be written.") from error
        with explaining_scratch_errors(scratch):
            run = _prepare(job, options, scratch)
            if job.cluster.address and stages_fit_a_cluster(job, options, run.input, run.steps, run.destination):
                workers = stack.enter_context(cluster_workers(job, run.steps, run.destination, scratch))
                run = replace(run, workers=workers)
            stack.push(lambda kind, error, traceback: _close(run.steps, error))
            yield run


def _close(steps: Sequence[Step], error: BaseException | None) -> None:
    for step in steps:
        for model in step.models if isinstance(step, ModelStep) else ():
            model.close(error)


@contextmanager
def explaining_scratch_errors(scratch: Path) -> Iterator[None]:
    try:
        yield
    except ScratchError as error:
        raise StorageError(
            f"{error}. If {scratch.parent} is full, free some space or set scratch to a larger disk, and run again: "
            "stored answers are kept."
        ) from error.__cause__


def targets_of(job: Job) -> Targets:
    return Targets.of(split.output_settings(job), split.input_settings(job))


def refuse_overlap(job: Job) -> None:
    logs_payloads = any(one.payload_log != "off" for one in model_jobs(job))
    targets_of(job).refuse_overlap(split.input_settings(job), logs_payloads=logs_payloads)


def _prepare(written: Job, options: RunOptions, scratch: Path) -> Run:
    job = dated(written, options.when)
    if options.publish:
        lineage, targets = targets_of(with_steady_store(written)).name_in_store, targets_of(job)
        refuse_overlap(job)
        store = Store(targets.store, read_only=options.read_only)
    else:
        lineage, targets = _lineage_without_output(job), None
        store = Store(Location.of(written.store or STORE, job.storage_options), read_only=options.read_only)

    is_sample = options.limit is not None
    if targets and is_sample:
        targets = targets.variant("sample")
    output, run_id = _name_of(targets) if targets else lineage, options.run_id or uuid.uuid4().hex
    store.create()
    tags = Tags(store, lineage)
    builder = StepBuilder(job, options, run_id, store, tags, lineage, targets, output, scratch)
    where, steps = builder.where(), builder.steps()
    models = [step for step in steps if isinstance(step, ModelStep)]

    source, settings = split.input_settings(job), split.output_settings(job)
    assembly = Assembly(steps, settings, source.name, scratch / "output")
    asking = [one for step in models for one in step.models]
    caches, ledgers = tuple(step.assignment.cache for step in asking), tuple(step.ledger for step in asking)
    first = models[0].assignment.model if models else None
    manifest = Manifest(
        job=job.model_dump(mode="json"),
        limit=options.limit,
        model=ModelInfo(first.name, first.revision, first.engine) if first else ModelInfo(None, None, None),
        store=StoreInfo(store.root.url, tags.current),
        versions=versions(builder.packages),
        report=targets.beside(REPORT).url if targets else None,
    )
    any_column = has_users_formatter(settings) or not all(step.reads_only_wanted_columns for step in models)
    added = tuple(name for step in steps for name in step.added_names)
    whole_rows = any(not step.reads_only_wanted_columns and not callable(step.settings.prompt) for step in models)
    # In memory, a wanted column must hold values that a request could. A selected one need not.
    also_wanted = [*assembly.metrics.wanted_columns, *([] if source.in_memory and not job.allow_empty else job.select)]
    return Run(
        input=replace(source, any_column_may_be_used=any_column, sends_whole_rows=whole_rows, added_columns=added),
        limit=options.limit,
        checks=replace(split.check_settings(job), is_sample=is_sample),
        wanted_columns=_wanted_columns([*filter(None, [where]), *steps], also_wanted),
        where=where,
        steps=steps,
        assembly=assembly,
        destination=Destination(settings, targets, store, caches, lineage, ledgers, is_sample, scratch / "output"),
        recorder=Recorder(manifest),
        scratch=scratch,
    )


def _wanted_columns(steps: Sequence[Step], at_the_end: Sequence[str]) -> list[str]:
    wanted: list[str] = []
    added: set[str] = set()
    for step in steps:
        with naming(step.name):
            wanted += [name for name in step.wanted_columns if name.lower() not in added]
        added.update(map(str.lower, step.added_names))
    return wanted + [name for name in at_the_end if name.lower() not in {*added, "row_error"}]


def _name_of(targets: Targets) -> str:
    """The output's whole path, relative to the store where possible, so that both can move together."""
    output, store = targets.output, targets.store
    if output.fs.protocol == store.fs.protocol:
        return f"output:{posixpath.relpath(f'/{output.path}', f'/{store.path}')}"
    return f"output:{output.url}"


def _lineage_without_output(job: Job) -> str:
    """What stands in for the output's name."""
    parts: list[object] = [job.model, job.mode, job.system, job.prompt, job.input_column]
    if job.steps or job.messages:
        parts.append(job.model_dump(mode="json", include={"steps", "messages"}))
    return f"python:{digest_of(parts)[:16]}"
