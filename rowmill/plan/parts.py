"""A part of a plan, for a step that asks only some of its requests, or some before the others."""

from dataclasses import replace
from pathlib import Path

from rowmill._util import sql
from rowmill.plan.chunking import cut_into_chunks, default_chunk_rows, take_canary
from rowmill.plan.planner import DISTINCT, Plan

_WANTED = "requests SEMI JOIN keys USING (key)"
_BATCH_ROWS = 32_768


def part_of(plan: Plan, keys: Path, name: str | None, *, with_canary: bool) -> Plan:
    """The plan's requests whose keys are in this Parquet file, in the plan's order. See `PlanSettings.in_parts`.

    Each counts as stored or missing as it did when the plan was made, so parts must not overlap.
    """
    with sql.connect(plan.folder) as database:
        database.read_parquet(sql.literal_path(plan.folder / DISTINCT), file_row_number=True).create_view("requests")
        database.read_parquet(sql.literal_path(keys)).create_view("keys")
        [(requests,)] = database.sql(f"SELECT count(*) FROM {_WANTED}").fetchall()
        wanted = database.sql(f"SELECT * FROM {_WANTED} ORDER BY file_row_number")
        rows = plan.settings.chunk_rows or default_chunk_rows(requests, on_cluster=plan.settings.on_cluster)
        salt, seeds = str(plan.wanted.max_tokens).encode(), plan.chunks[0].seeds
        chunks = cut_into_chunks(wanted.to_arrow_reader(_BATCH_ROWS), rows, plan.folder, salt, seeds, name or "rest")
    canary = None
    if with_canary and plan.canary:
        canary, chunks = take_canary(chunks, plan.folder, name or "rest")
    return replace(plan, chunks=tuple(chunks), canary=canary, part=name)
