"""Joins answers to rows by key. A model step's counts come from here."""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import sql
from rowmill._util.blobs import read_blobs
from rowmill.data import Partition, Table
from rowmill.data.sizes import spans
from rowmill.errors import RowError, RowmillError
from rowmill.executors import Assignment
from rowmill.modes import Mode
from rowmill.modes.columns import DETAILS, added_columns
from rowmill.plan import Plan
from rowmill.steps.counts import Counts
from rowmill.steps.failures import is_of_step, named
from rowmill.store import Index
from rowmill.types import EMPTY, SKIPPED, UNANSWERED, Failure

_JOINED = """
    SELECT row, first, "at", size, cut_off, finish_reason, prompt_tokens, completion_tokens,
           CASE WHEN "at" IS NULL THEN failure END AS failure
    FROM read_parquet($keys)
    LEFT JOIN answers USING (key)
    LEFT JOIN (SELECT key, min(failure) AS failure FROM read_parquet($failures) GROUP BY key) USING (key)
    UNION ALL BY NAME
    SELECT row, failure FROM read_parquet($unasked)
    ORDER BY row
"""
_ANSWERED = 'SELECT "at", size FROM read_parquet($keys) JOIN answers USING (key) WHERE first ORDER BY row'


class Merger:
    """Writes the added columns into `path`. Going through `failures` does that, and fills in `counts`."""

    def __init__(self, mode: Mode, plan: Plan, assignment: Assignment, path: Path, *, may_lack: bool) -> None:
        """With `may_lack`, a request that has neither an answer nor a failure is UNANSWERED."""
        self._mode, self._plan, self._path, self._may_lack = mode, plan, path, may_lack
        self._step, self._index, self._failed = assignment.step, assignment.index, assignment.failures
        self.counts = Counts()

    def failures(self, table: Table) -> Iterator[tuple[int, Failure]]:
        """The rows without an answer, as later steps see them. `table` is the one that was planned."""
        mode, plan, index = self._mode, self._plan, self._index
        files = {name: sql.literal_path(plan.folder / f"{name}.parquet") for name in ("keys", "unasked")}
        index.refresh()
        with sql.connect(plan.folder) as database:
            index.load(database, plan.wanted)
            mode.settle_types(self._payloads(database, files["keys"]))
            schema = added_columns(mode)
            joined = database.sql(_JOINED, params=files | {"failures": self._failed.files()}).to_arrow_reader(32_768)
            with pa.ipc.new_file(str(self._path), schema) as added:
                for partition, rows in _within_bytes(_by_partition(joined, table)):
                    values, failures = _read_answers(rows, mode, index, table, self._may_lack)
                    errors = pa.array([failure and str(failure) for failure in failures], pa.string())
                    added.write_batch(pa.record_batch([*values, *_details(rows, errors)], schema=schema))
                    _count_answers(self.counts, rows, errors.is_null(), plan.cached_bytes)
                    for at, failure in compress(enumerate(failures), failures):
                        assert failure is not None
                        if passed_on := self._note(table, partition.ids[at], failure, at in partition.failures):
                            yield partition.ids[at], passed_on

    def _note(self, table: Table, row: int, failure: Failure, came_in: bool) -> Failure | None:
        """Counts the row. In a job with steps, only what has really failed is passed on."""
        if self._step is None or failure in (EMPTY, SKIPPED):
            self.counts.add_failure(table, row, failure)
            return None if self._step else failure
        is_carried = came_in and not is_of_step(self._step, failure)
        failure = failure if came_in else named(self._step, failure)
        self.counts.add_failure(table, row, failure, is_carried=is_carried)
        return failure

    def _payloads(self, database: duckdb.DuckDBPyConnection, keys: str) -> Iterator[list[bytes]]:
        for batch in database.sql(_ANSWERED, params={"keys": keys}).to_arrow_reader(8_192):
            for low, high in spans(batch["size"].to_numpy()):
                places = (batch[name][low:high].to_pylist() for name in ("at", "size"))
                yield list(filter(None, read_blobs(self._index.payloads, *places)))


def _by_partition(joined: pa.RecordBatchReader, table: Table) -> Iterator[tuple[Partition, pa.RecordBatch]]:
    """The joined rows, cut where the table's partitions end."""
    waiting = joined.schema.empty_table()
    for partition in table.partitions([]):
        ids = partition.ids
        while len(waiting) < len(ids):
            waiting = pa.concat_tables([waiting, pa.table(joined.read_next_batch())])
        rows, waiting = pa.concat_batches(waiting.slice(0, len(ids)).to_batches()), waiting.slice(len(ids))
        if rows["row"][0].as_py() != ids[0] or rows["row"][-1].as_py() != ids[-1]:
            raise RuntimeError(f"The plan and the input are out of step at row {ids[0]}.")
        yield partition, rows


def _within_bytes(
    partitions: Iterator[tuple[Partition, pa.RecordBatch]],
) -> Iterator[tuple[Partition, pa.RecordBatch]]:
    """Cuts a partition whose answers are too large to hold at once."""
    for partition, rows in partitions:
        for low, high in spans(rows["size"].fill_null(0).to_numpy()):
            yield partition.slice(low, high), rows[low:high]


def _details(rows: pa.RecordBatch, errors: pa.Array) -> list[pa.Array]:
    """The columns of DETAILS. A skipped row has no error: its finish reason says why it has no answer."""
    reasons = rows["finish_reason"]
    if (is_skipped := pc.equal(errors, str(SKIPPED)).fill_null(False)).true_count:
        errors, reasons = pc.if_else(is_skipped, None, errors), pc.if_else(is_skipped, SKIPPED.kind, reasons)
    return [errors, reasons, *(rows[name] for name in DETAILS.names[2:])]


def _read_answers(
    rows: pa.RecordBatch, mode: Mode, index: Index, table: Table, may_lack: bool
) -> tuple[list[pa.Array], list[Failure | None]]:
    """The mode's columns, and why each row has no answer."""
    failures = [Failure.from_json(text) if text else None for text in rows["failure"].to_pylist()]
    payloads = read_blobs(index.payloads, rows["at"].to_pylist(), rows["size"].to_pylist())
    nothing = (None,) * len(mode.fields)
    values: list[tuple[Any, ...]] = []
    for position, (payload, is_cut_off) in enumerate(zip(payloads, rows["cut_off"].to_pylist(), strict=True)):
        if payload is None and failures[position] is None:
            if not may_lack:
                raise RowmillError(
                    f"{table.place(rows['row'][position].as_py())}: its answer is gone from {index.cache.store_root}, "
                    "so nothing was published. Run again to ask for it."
                )
            failures[position] = UNANSWERED
        read = mode.read_cut_off if is_cut_off else mode.read
        try:
            values.append(nothing if payload is None else read(payload))
        except RowError as error:
            failures[position] = error.failure
            values.append(nothing)
    columns = zip(zip(*values, strict=True), mode.fields, strict=True)
    return [_array(column, field.type) for column, field in columns], failures


def _array(values: tuple[Any, ...], type: pa.DataType) -> pa.Array:
    # pyarrow builds an extension type, such as JSON, from Python values only at the top level.
    plain = _storage_type(type)
    return pa.array(values, type) if plain == type else pa.array(values, plain).cast(type)


def _storage_type(type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_storage_type(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(type.value_field.with_type(_storage_type(type.value_type)))
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def _count_answers(counts: Counts, rows: pa.RecordBatch, answered: pa.Array, cached_bytes: int) -> None:
    def total(column: pa.Array) -> int:
        return pc.sum(column).as_py() or 0

    paid = pc.and_(rows["first"], pc.greater_equal(rows["at"], cached_bytes))
    inferred = total(pc.and_(paid, answered))
    counts.rows.inferred += inferred
    counts.rows.reused += total(answered) - inferred
    counts.rows.truncated += total(rows["cut_off"])
    counts.tokens.prompt += total(rows["prompt_tokens"].filter(paid))
    counts.tokens.completion += total(rows["completion_tokens"].filter(paid))
