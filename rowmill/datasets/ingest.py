"""Reads a job's input, once, into a snapshot."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from rowmill.datasets.declared import check_type_names, declare
from rowmill.datasets.readers import reader_for
from rowmill.datasets.readers.base import MOST_COLUMNS, Chunk, excerpt
from rowmill.datasets.readers.source import Source
from rowmill.datasets.recorder import Recorder
from rowmill.datasets.schema import Columns
from rowmill.datasets.snapshot import Snapshot
from rowmill.datasets.sources import extension, file_name, input_files, input_folder, missing
from rowmill.errors import InputRefused
from rowmill.job.job import Job


def ingest(job: Job, folder: Path, *, limit: int | None = None, columns: Sequence[str] = ()) -> Snapshot:
    """Stops after `limit` rows. `columns`, the names that the job uses, help to find a header. Raises InputRefused."""
    check_type_names(job.input_schema)
    files = input_files(job)
    root = input_folder(job)
    digests: list[str] = []
    with Recorder(folder) as recorder:
        for file in files:
            source = Source(file, root, job, [*columns, *job.input_schema], recorder.folder, sampling=limit is not None)
            try:
                with source:
                    _record(source, recorder, limit, mark=job.checks.on_invalid == "mark")
            except FileNotFoundError:
                raise missing(file) from None
            recorder.end_file(_short_name(source), source.unit, source.delimiter)
            digests.append(source.digest)
            if recorder.rows == limit:
                break
        if not recorder.rows:
            where = files[0] if len(files) == 1 else root
            raise InputRefused(f"{where}: there are no rows. Check that it is the right input, and was saved whole.")
        snapshot = recorder.finish(_combined(digests) if limit is None else None)
    return declare(snapshot, job) if job.input_schema else snapshot


def _record(source: Source, recorder: Recorder, limit: int | None, *, mark: bool) -> None:
    read = reader_for(source, extension(file_name(source.location)))
    with closing(read(source)) as chunks:
        for number, whole in enumerate(chunks):
            if not number and recorder.rows and source.has_header and isinstance(whole.rows, pa.Table):
                _refuse_a_row_as_header(whole.rows.column_names, recorder.columns, source)
            for chunk in whole.batches(None if limit is None else limit - recorder.rows):
                recorder.add(_judged(chunk, source, mark))
                if len(recorder.columns) > MOST_COLUMNS:
                    remedy = "Put keys that vary from row to row inside one field."
                    raise InputRefused(f"{source.name}: there are more than {MOST_COLUMNS:,} columns. {remedy}")
            if recorder.rows == limit:
                return


def _refuse_a_row_as_header(names: list[str], earlier: Columns, source: Source) -> None:
    """Tools that split a file leave its header in the first part only."""
    if not any(name in earlier for name in earlier.known_as(names)):
        cause = f"its header, {excerpt(', '.join(names))}, names no column of the files before it"
        raise InputRefused(f"{source.name}: {cause}. Give every file a header, or leave this one out with a glob.")


def _judged(chunk: Chunk, source: Source, mark: bool) -> Chunk:
    problems = {}
    for index, broken in sorted(chunk.broken.items()):
        if not mark:
            raise InputRefused(broken.refusal(source.place(chunk.lines[index])))
        problems[index] = broken.reason(f"{_short_name(source)} {source.unit} {chunk.lines[index]}")
    chunk.problems = problems
    return chunk


def _short_name(source: Source) -> str:
    """Reasons are published, so they name a file the same way wherever the job is run from."""
    return "/".join([*source.folders, file_name(source.location)])


def _combined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("\n".join(digests).encode()).hexdigest()
