"""Joins answers to rows by key. A model step's counts come from here."""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any, cast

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
    SELECT row, round >= asked_in AS paid, "at", size, cut_off, finish_reason, prompt_tokens, completion_tokens,
           CASE WHEN "at" IS NULL THEN failure END AS failure
    FROM (
        SELECT * EXCLUDE (key), key::UUID AS id FROM read_parquet($keys)
        LEFT JOIN (SELECT key, min(failure) AS failure FROM read_parquet($failures) GROUP BY key) USING (key)
    )
    LEFT JOIN answers ON id = answers.key::UUID
    UNION ALL BY NAME
    SELECT row, failure FROM read_parquet($unasked)
    ORDER BY row
"""
_ANSWERED = 'SELECT "at", size FROM read_parquet($keys) JOIN answers USING (key) GROUP BY ALL ORDER BY min(row)'


def distinct_payloads(plan: Plan, index: Index) -> Iterator[list[bytes]]:
    """For `Mode.settle_types`: in the order of their first rows. Nothing is read until it is gone through."""
    index.select_plan(plan.folder)
    index.refresh()
    with sql.connect(plan.folder) as database:
        index.load(database, plan.wanted)
        keys = {"keys": sql.literal_path(plan.folder / "keys.parquet")}
        for batch in database.sql(_ANSWERED, params=keys).to_arrow_reader(8_192):
            for low, high in spans(batch["size"].to_numpy()):
                places = (batch[name][low:high].to_pylist() for name in ("at", "size"))
                yield list(filter(None, read_blobs(index.payloads, *places)))


class Merger:
    """Writes the added columns into `path`. Going through `failures` does that, and fills in `counts`.

    The mode's types must be settled. Of the plan's files it needs only `keys.parquet` and `unasked.parquet`, and of the
    index only its notes, so it can run on another machine, and for a part of the rows.
    """

    def __init__(
        self, mode: Mode, plan: Plan, assignment: Assignment, path: Path, *, may_lack: bool, stand_ins: Path | None
    ) -> None:
        """A request that has neither an answer nor a failure takes its row's payload in `stand_ins`, a file of one
        column. Without that, and with `may_lack`, it is UNANSWERED.
        """
        self._stand_ins = stand_ins
        self._mode, self._plan, self._path, self._may_lack = mode, plan, path, may_lack
        self._step, self._index, self._failed = assignment.step, assignment.index, assignment.failures
        self.counts = Counts()

    def failures(self, table: Table) -> Iterator[tuple[int, Failure]]:
        """The rows without an answer, as later steps see them. `table` is the one that was planned."""
        mode, plan, index = self._mode, self._plan, self._index
        files = {name: sql.literal_path(plan.folder / f"{name}.parquet") for name in ("keys", "unasked")}
        index.select_plan(plan.folder)
        index.refresh()
        with sql.connect(plan.folder) as database:
            index.load(database, plan.wanted)
            schema = added_columns(mode)
            joined = database.sql(_JOINED, params=files | {"failures": self._failed.files()}).to_arrow_reader(32_768)
            with pa.ipc.new_file(str(self._path), schema) as added:
                for partition, rows in _within_bytes(_by_partition(joined, self._partitions(table))):
                    payloads, spared = self._payloads_of(partition, rows)
                    values, failures = _read_answers(rows, payloads, mode, index, table, self._may_lack)
                    errors = pa.array([failure and str(failure) for failure in failures], pa.string())
                    added.write_batch(pa.record_batch([*values, *_details(rows, errors)], schema=schema))
                    self._count_answers(rows, payloads, errors.is_null(), spared)
                    for at, failure in compress(enumerate(failures), failures):
                        assert failure is not None
                        if passed_on := self._note(table, partition.ids[at], failure, at in partition.failures):
                            yield partition.ids[at], passed_on

    def _partitions(self, table: Table) -> Iterator[Partition]:
        if self._stand_ins is None:
            return table.partitions([])
        return table.extended(self._stand_ins).partitions([self._mode.settings.output_column])

    def _payloads_of(self, partition: Partition, rows: pa.RecordBatch) -> tuple[list[bytes | None], int]:
        """Each row's, and how many of them are stand-ins."""
        payloads = read_blobs(self._index.payloads, rows["at"].to_pylist(), rows["size"].to_pylist())
        if self._stand_ins is None:
            return payloads, 0
        stand_ins = partition.values(self._mode.settings.output_column)
        is_open = pc.and_(rows["at"].is_null(), rows["failure"].is_null()).to_pylist()
        spared = [at for at in compress(range(len(rows)), is_open) if stand_ins[at]]
        for at in spared:
            payloads[at] = stand_ins[at]
        return payloads, len(spared)

    def _count_answers(
        self, rows: pa.RecordBatch, payloads: list[bytes | None], answered: pa.Array, spared: int
    ) -> None:
        def total(column: pa.Array) -> int:
            return pc.sum(column).as_py() or 0

        counts, tokens = self.counts.rows, self.counts.tokens
        paid = rows["paid"].fill_null(False)
        inferred = total(pc.and_(paid, answered))
        counts.inferred += inferred
        counts.spared += spared
        counts.reused += total(answered) - inferred - spared
        counts.truncated += total(rows["cut_off"])
        tokens.prompt += total(rows["prompt_tokens"].filter(paid))
        tokens.completion += total(rows["completion_tokens"].filter(paid))
        for payload in filter(None, compress(payloads, paid.to_pylist())) if paid.true_count else ():
            if details := self._mode.token_details(payload):
                tokens.cached += details.get("cached_tokens", 0)
                tokens.reasoning += details.get("reasoning_tokens", 0)

    def _note(self, table: Table, row: int, failure: Failure, came_in: bool) -> Failure | None:
        """Counts the row. In a job with steps, only what has really failed is passed on."""
        if self._step is None or failure in (EMPTY, SKIPPED):
            self.counts.add_failure(table, row, failure)
            return None if self._step else failure
        is_carried = came_in and not is_of_step(self._step, failure)
        failure = failure if came_in else named(self._step, failure)
        self.counts.add_failure(table, row, failure, is_carried=is_carried)
        return failure


def _by_partition(
    joined: pa.RecordBatchReader, partitions: Iterator[Partition]
) -> Iterator[tuple[Partition, pa.RecordBatch]]:
    """The joined rows, cut where the table's partitions end."""
    waiting = joined.schema.empty_table()
    for partition in partitions:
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
    rows: pa.RecordBatch, payloads: list[bytes | None], mode: Mode, index: Index, table: Table, may_lack: bool
) -> tuple[list[pa.Array], list[Failure | None]]:
    """The mode's columns, and why each row has no answer."""
    if None not in payloads and (plain := mode.read_plain(cast(list[bytes], payloads))):
        return plain, [None] * len(payloads)
    failures = [Failure.from_json(text) if text else None for text in rows["failure"].to_pylist()]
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
