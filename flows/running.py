"""What stands around a flow's stages: secrets, the log, the scratch folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect.blocks.system import Secret
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rowmill import secrets, validation
from rowmill.errors import BadJob
from rowmill.job import Job
from rowmill.output.record import Record
from rowmill.run import Run
from rowmill.scratch import scratch_folder

log = logging.getLogger(__name__)


@contextmanager
def running(job: Job, **options: Any) -> Iterator[Run]:
    validation.preload(job)
    with _logging_to_prefect(), scratch_folder(job.scratch) as scratch:
        _load_secret_blocks(job)
        run = Run.prepare(job, scratch, **options)
        Record(run).begin(flow_run={"id": flow_run.id, "name": flow_run.name})
        log.info("%s", run.describe())
        yield run


def _load_secret_blocks(job: Job) -> None:
    names = secrets.block_names(job.storage_options) | secrets.block_names(job.engine_options)
    for name in names | ({job.api_key_block} if job.api_key_block else set()):
        try:
            block: Any = Secret.load(name, _sync=True)  # type: ignore[call-arg]
        except ValueError as error:
            raise BadJob(f"There is no Prefect Secret block {name}. Create it under Blocks in the UI.") from error
        secrets.blocks[name] = str(block.get())


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    logger, handler, run_id = logging.getLogger("rowmill"), APILogHandler(logging.INFO), flow_run.id
    # Other runs may share this process, and their lines this logger.
    handler.addFilter(lambda record: flow_run.id == run_id)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
