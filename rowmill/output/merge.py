"""Joins answers to rows by key. Every count in the manifest comes from here."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import sql
from rowmill._util.blobs import read_blobs
from rowmill.data import Table
from rowmill.errors import RowError, RowmillError
from rowmill.modes import Mode
from rowmill.output.columns import DETAILS, added_columns
from rowmill.pipeline.run import Run
from rowmill.plan import Plan
from rowmill.plan.render import EMPTY
from rowmill.types import Failure

_MOST_KINDS = 50

_JOINED = """
    SELECT row, first, "at", size, finish_reason, prompt_tokens, completion_tokens,
           CASE WHEN "at" IS NULL THEN error END AS error
    FROM read_parquet($keys)
    LEFT JOIN answers USING (key)
    LEFT JOIN (SELECT key, min(error) AS error FROM read_parquet($failures) GROUP BY key) USING (key)
    UNION ALL BY NAME
    SELECT row, error FROM read_parquet($unasked)
    ORDER BY row
"""


@dataclass
class Counts:
    """Each row is inferred, reused, failed or empty. A repeat of an inferred row counts as reused."""

    rows: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("total", "inferred", "reused", "failed", "empty", "truncated"), 0)
    )
    tokens: dict[str, int] = field(default_factory=lambda: {"prompt": 0, "completion": 0})
    """Of the answers that this run paid for."""
    errors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By kind: how many rows, and the first one's place and message."""


def merge(run: Run, snapshot: Table, plan: Plan) -> tuple[Table, Counts]:
    mode, counts = run.mode(snapshot.schema), Counts()
    schema, path = added_columns(run.job, mode), run.folder("merge") / "added.arrow"
    run.index.refresh()
    with sql.connect(run.scratch) as database, pa.ipc.new_file(str(path), schema) as added:
        run.index.load(database, plan.max_tokens)
        for joined in _in_step(_join(database, run, plan), snapshot):
            values, errors = _read(run, mode, snapshot, joined)
            _count(counts, snapshot, plan, joined, errors)
            details = [pa.array(errors, pa.string()), *(joined[name] for name in DETAILS.names[1:])]
            added.write_batch(pa.record_batch([*values, *details], schema=schema))
    table = snapshot.extended(path)
    name = f"{run.job.output_column}_error"
    texts = (
        (row, text) for one in table.partitions([name]) for row, text in zip(one.ids, one.values(name), strict=True)
    )
    return table.marked((row, Failure(*text.split(": ", 1))) for row, text in texts if text), counts


def _join(database: duckdb.DuckDBPyConnection, run: Run, plan: Plan) -> pa.RecordBatchReader:
    files = {name: sql.literal_path(plan.folder / f"{name}.parquet") for name in ("keys", "unasked")}
    return database.sql(_JOINED, params=files | {"failures": run.failures.files()}).to_arrow_reader(32_768)


def _in_step(joined: pa.RecordBatchReader, snapshot: Table) -> Iterator[pa.RecordBatch]:
    """The joined rows, cut where the snapshot's batches end."""
    waiting = joined.schema.empty_table()
    for batch in snapshot.partitions([]):
        while len(waiting) < len(batch):
            waiting = pa.concat_tables([waiting, pa.table(joined.read_next_batch())])
        rows, waiting = pa.concat_batches(waiting.slice(0, len(batch)).to_batches()), waiting.slice(len(batch))
        if rows["row"][0].as_py() != batch.start or rows["row"][-1].as_py() != batch.start + len(batch) - 1:
            raise RuntimeError(f"The plan and the input are out of step at row {batch.start}.")
        yield rows


def _read(run: Run, mode: Mode, snapshot: Table, joined: pa.RecordBatch) -> tuple[list[pa.Array], list[str | None]]:
    errors: list[str | None] = joined["error"].to_pylist()
    nothing = (None,) * len(mode.fields)
    values: list[tuple[Any, ...]] = []
    for payload in read_blobs(run.index.payloads, joined["at"].to_pylist(), joined["size"].to_pylist()):
        if payload is None and errors[len(values)] is None:
            raise RowmillError(
                f"{snapshot.place(joined['row'][len(values)].as_py())}: its answer is gone from {run.targets.store}, "
                "so nothing was published. Run again to ask for it."
            )
        try:
            values.append(nothing if payload is None else mode.read(payload))
        except RowError as error:
            errors[len(values)] = str(error).encode(errors="replace").decode()
            values.append(nothing)
    columns = zip(zip(*values, strict=True), mode.fields, strict=True)
    return [_array(column, field.type) for column, field in columns], errors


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


def _count(counts: Counts, snapshot: Table, plan: Plan, joined: pa.RecordBatch, errors: list[str | None]) -> None:
    def total(column: pa.Array) -> int:
        return pc.sum(column).as_py() or 0

    answered = pa.array(errors, pa.string()).is_null()
    paid = pc.and_(joined["first"], pc.greater_equal(joined["at"], plan.held_bytes))
    inferred = total(pc.and_(paid, answered))
    counts.rows["total"] += len(joined)
    counts.rows["inferred"] += inferred
    counts.rows["reused"] += total(answered) - inferred
    counts.rows["truncated"] += total(pc.equal(joined["finish_reason"], "length"))
    for name in counts.tokens:
        counts.tokens[name] += total(joined[f"{name}_tokens"].filter(paid))
    for position in pc.indices_nonzero(pc.invert(answered)).to_pylist():
        error = errors[position] or ""
        counts.rows["empty" if error == EMPTY else "failed"] += 1
        if error != EMPTY:
            kind = error.partition(":")[0][:40]
            kind = kind if kind in counts.errors or len(counts.errors) < _MOST_KINDS else "other"
            if kind not in counts.errors:
                place = snapshot.place(joined["row"][position].as_py())
                counts.errors[kind] = {"rows": 0, "first": place, "message": error[:500]}
            counts.errors[kind]["rows"] += 1
