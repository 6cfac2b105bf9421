"""Decides whether the stages of a job with a cluster run there too, or only its inference."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cloudpickle
from fsspec.core import split_protocol

from rowmill.cluster import Workers
from rowmill.engines import engine_class
from rowmill.errors import EngineDown, require
from rowmill.executors.ray.shared_folder import shared_folder
from rowmill.executors.ray.worker_context import WorkerContext
from rowmill.job.job import Job
from rowmill.job.settings import InputSettings
from rowmill.output.destination import Destination
from rowmill.pipeline.options import RunOptions
from rowmill.steps import ModelStep, Step
from rowmill.steps.cascade import CascadeStep

log = logging.getLogger(__name__)


def stages_fit_a_cluster(
    job: Job, options: RunOptions, source: InputSettings, steps: Sequence[Step], destination: Destination
) -> bool:
    """A sample and a run that only looks are small work. For any other run that does not fit, the log says why."""
    if options.limit is not None or options.read_only:
        return False
    if reason := _why_not(job, source, steps, destination):
        log.info("Only inference runs on the cluster, since %s.", reason)
    return reason is None


def _why_not(job: Job, source: InputSettings, steps: Sequence[Step], destination: Destination) -> str | None:
    store, models = destination.store.root, [step for step in steps if isinstance(step, ModelStep)]
    protocols = [store.fs.protocol] if isinstance(store.fs.protocol, str) else store.fs.protocol
    if store.is_local or source.in_memory or source.path.partition("://")[0] not in protocols:
        return "the input and the store are not both in buckets of one kind"
    if any(isinstance(step, CascadeStep) for step in models):
        return "the job has a cascade"
    if any(map(_may_read_local_media, models)):
        return "image_access.folders has a local folder"
    if any(step.assignment.settings.cluster.address != job.cluster.address for step in models):
        return "a step has another cluster.address"
    if any(step.assignment.settings.batch or step.assignment.batches.all() for step in models):
        return "a provider's batches hold some of its model's requests"
    try:
        cloudpickle.dumps([steps, destination])
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return f"a function of the job cannot be sent there ({error})"
    return None


def _may_read_local_media(step: ModelStep) -> bool:
    """A node that lacks the folder would fail its rows as missing, and one with other files would key them by those."""
    requests, folders = step.settings.requests, step.settings.images.access.folders
    is_local = (split_protocol(folder)[0] in (None, "file", "local") for folder in folders)
    return (requests.has_images or requests.has_audio) and any(is_local)


@contextmanager
def cluster_workers(
    job: Job, steps: Sequence[Step], destination: Destination, scratch: Path
) -> Iterator[Workers | None]:
    """None if the cluster cannot be reached, since a run whose answers are all stored can do without it."""
    require("cluster.address", "ray", "ray")
    from rowmill.cluster.ray_workers import RayWorkers
    from rowmill.executors.ray.connection import connected

    with ExitStack() as stack:
        try:
            stack.enter_context(connected(str(job.cluster.address)))
        except EngineDown as error:
            log.warning("Reading and planning on this machine. %s", str(error).partition("\n")[0])
            yield None
            return
        log.info("Reading, planning and merging on the Ray cluster.")
        folder = stack.enter_context(shared_folder(destination.store.root))
        yield RayWorkers(folder, scratch, _context(job, steps), job.scratch, job.cluster.placement_timeout)


def _context(job: Job, steps: Sequence[Step]) -> WorkerContext:
    """Planning asks a server which model it has, so it takes a server's credentials too."""
    variables, named = set(job.cluster.forward_env), [job.storage_options]
    for step in steps:
        if isinstance(step, ModelStep):
            engine = step.assignment.engine
            variables.update(engine_class(step.assignment.model.engine).environment_variables(engine))
            variables.update(step.assignment.settings.cluster.forward_env)
            block = engine.server.api_key_block
            named += [engine.options, engine.server.headers, {"key": block and f"block:{block}"}]
    return WorkerContext.of(variables, {"job": named})
