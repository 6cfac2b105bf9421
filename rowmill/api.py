"""Rowmill from Python and notebooks. docs/python.md is its manual."""

import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from rowmill import data
from rowmill.engines import warm
from rowmill.errors import RowmillError
from rowmill.executors import Progress
from rowmill.job.arguments import job_from_arguments, refuse_unless_count, refuse_unless_switch
from rowmill.job.job import Job
from rowmill.job.split import input_settings
from rowmill.output.targets import has_default_output
from rowmill.pipeline import events
from rowmill.pipeline.direct import run_stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.preview import preview
from rowmill.pipeline.run import open_run
from rowmill.report.notebook import NotebookProgress, in_notebook, result_html, silence_widget_warning
from rowmill.report.preview import Preview
from rowmill.report.summary import summary
from rowmill.report.survey import Survey
from rowmill.report.terminal import TerminalProgress

if TYPE_CHECKING:
    import datasets
    import pandas
    import polars
    import pyarrow

log = logging.getLogger(__name__)

_STAGES_SHOWN = {
    "ingest": "Reading the input",
    "check_input": "Checking the input",
    "plan": "Planning",
    "merge": "Merging the answers",
    "transform": "Working",
    "assemble": "Putting the output together",
    "check_output": "Checking the output",
}


class Result:
    """A run's rows, in input order, with the added columns.

    They wait in the run's scratch folder until this object is dropped, and take memory only when converted.
    """

    def __init__(self, manifest: dict[str, Any], rows: data.Table, original: data.Original, survey: Survey) -> None:
        self.manifest = manifest
        self._rows = rows
        self._original = original
        self._survey = survey

    def to_pandas(self) -> "pandas.DataFrame":
        """With the index and the types of an input frame."""
        return data.to_pandas(self._rows, self._original)

    def to_polars(self) -> "polars.DataFrame":
        return data.to_polars(self._rows, self._original)

    def to_arrow(self) -> "pyarrow.Table":
        return data.to_arrow(self._rows, self._original)

    def to_dataset(self) -> "datasets.Dataset":
        """A Hugging Face dataset, with the features of an input dataset."""
        return data.to_dataset(self._rows, self._original)

    def to_list(self) -> list[dict[str, Any]]:
        return data.to_list(self._rows, self._original)

    def __len__(self) -> int:
        return self._rows.rows

    def __repr__(self) -> str:
        return summary(self.manifest)

    def _repr_html_(self) -> str:
        return result_html(self.manifest, self._survey)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Result's rows are in a scratch folder that goes with it. Keep its to_pandas() or to_arrow()."
        )


def run(
    job: Job | str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    fresh: bool = False,
    retry_invalid: bool = False,
    keep_warm: bool = False,
    progress: bool = True,
    wait: bool = True,
    **fields: Any,
) -> Result:
    """Runs a model over every row of a dataset, in this process, without Prefect. Stored answers are reused.

        result = rowmill.run(input=frame, model=MODEL, prompt="Review: {{ text }}")

    Args:
        job: A Job, or the path of a job file. Leave it out to give only fields.
        limit: Try only the first rows. Their answers count toward the full run.
        fresh: Ask everything again, and look up the model's newest commit.
        retry_invalid: Ask again for the stored answers that break output_schema.
        keep_warm: Leave the model loaded for the next call, until `release()`, another model's turn, or exit.
        progress: Show a progress bar.
        wait: With False, raise Pending instead of waiting for a provider's batches.
        **fields: Any of a job's fields, which override `job`. `input` may be a path, a pandas or Polars frame, an
            Arrow table or stream, a Hugging Face dataset or a list of dicts. `output_schema` may be a pydantic class,
            and `prompt`, `model` and `formatter` may be functions, in `steps` too.

    Raises:
        BadJob, InputRefused, OutputRejected, Pending, or their base, RowmillError.
    """
    try:
        refuse_unless_count("limit", limit, least=1)
        refuse_unless_switch(
            fresh=fresh, retry_invalid=retry_invalid, keep_warm=keep_warm, progress=progress, wait=wait
        )
        whole_job, publish = _job(job, fields)
        options = RunOptions(limit and int(limit), fresh, retry_invalid, keep_warm, wait, publish=publish)
        silence_widget_warning()
        return _run(whole_job, options, progress)
    except RowmillError as error:
        raise _shortened(error) from None


def check(
    job: Job | str | os.PathLike[str] | None = None, *, limit: int | None = None, show: int = 3, **fields: Any
) -> Preview:
    """Reads and checks the input as `run` would, and says what it would ask. Needs no model, and writes nothing.

    `show` is how many rendered prompts to keep. `job`, `limit`, the fields and the errors are those of `run`.
    """
    try:
        refuse_unless_count("limit", limit, least=1)
        refuse_unless_count("show", show, least=0)
        whole_job, publish = _job(job, fields)
        silence_widget_warning()
        with events.unheard():
            return preview(whole_job, RunOptions(limit and int(limit), publish=publish), int(show or 0))
    except RowmillError as error:
        raise _shortened(error) from None


def release() -> None:
    """Stops the model that `keep_warm` left loaded, if any, and frees its device. One in use stops with its call."""
    warm.release()


def _job(given: Job | str | os.PathLike[str] | None, fields: dict[str, Any]) -> tuple[Job, bool]:
    """The job, and whether it publishes. A Job or a file keeps the default output that it has in `rowmill run`."""
    job = job_from_arguments(given, fields)
    source = input_settings(job)
    if source.in_memory:
        data.check_in_memory_kind(source.in_memory.value)
    return job, bool(job.output) or (given is not None and has_default_output(source))


def _run(job: Job, options: RunOptions, progress: bool) -> Result:
    in_memory = input_settings(job).in_memory
    original = data.remember(in_memory.value if in_memory else None)
    if options.publish and (index := original.index_names()):
        log.warning("The frame's index (%s) is not written to the output. Pass frame.reset_index().", ", ".join(index))
    with ExitStack() as scratch:
        with events.unheard(), _showing_progress(progress), open_run(job, options, keep_scratch=scratch) as opened:
            output, manifest = run_stages(opened)
            output.records.keep_here()
        result = Result(manifest, output.records, original, opened.recorder.survey)
        weakref.finalize(result, _remove_scratch, scratch.pop_all(), os.getpid())
    return result


def _remove_scratch(scratch: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child, such as a data loader's worker.
        scratch.close()


@contextmanager
def _showing_progress(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
    elif not in_notebook():
        with events.listening(events.on_progress(TerminalProgress().show)):
            yield
    else:
        bar = NotebookProgress()

        def show(event: events.Event) -> None:
            if isinstance(event, Progress):
                bar.show(event)
            elif isinstance(event, events.StageStarted) and event.name in _STAGES_SHOWN:
                bar.say((f"{event.step}: " if event.step else "") + _STAGES_SHOWN[event.name])

        try:
            with events.listening(show):
                yield
        finally:
            bar.close()


def _shortened(error: RowmillError) -> RowmillError:
    """Its message says all that there is to fix, and Rowmill's own frames would push that out of sight."""
    log.debug("The call failed.", exc_info=error)
    return error.with_traceback(None)
