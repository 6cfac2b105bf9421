"""Finds the tag of an output that was renamed, or whose store has moved, by where its rows' answers are."""

from collections import defaultdict
from pathlib import Path
from statistics import median

import pyarrow as pa

from rowmill._util import sql
from rowmill.data import Table
from rowmill.modes import Mode, RenderedRequest
from rowmill.plan.keys import key_of, key_prefix
from rowmill.plan.render import render_row
from rowmill.store import Index
from rowmill.store.tags import Tags

_PROBED_ROWS = 500
_FOUND = "SELECT tag, request, max(written) FROM probes JOIN usable USING (key) GROUP BY tag, request"


def choose_tag(table: Table, mode: Mode, index: Index, tags: Tags, scratch: Path) -> str:
    """The run's first plan chooses, and its later steps take the same."""
    if tags.chosen is None:
        tags.chosen = _find_tag(table, mode, index, tags.candidates, scratch) if tags.candidates else tags.current
    return tags.chosen


def _find_tag(table: Table, mode: Mode, index: Index, candidates: list[str], scratch: Path) -> str:
    """Of the tags that hold most of the answered rows, and no tag at all, the one with the newest answers."""
    requests = _some_requests(table, mode)
    prefixes = {tag: key_prefix(mode, tag) for tag in ("", *candidates)}
    probes = [
        {"tag": tag, "request": number, "key": key_of(prefix, request)}
        for tag, prefix in prefixes.items()
        for number, request in enumerate(requests)
    ]
    if not probes:
        return ""
    index.select([pa.array([probe["key"] for probe in probes])], len(probes))
    index.copy_notes()
    index.refresh()
    with sql.connect(scratch) as database:
        index.load(database, mode.wanted)
        database.register("probes", pa.Table.from_pylist(probes))
        found = database.sql(_FOUND).fetchall()
    times = defaultdict(list)
    for tag, _, written in found:
        times[tag].append(written)
    answered = len({request for _, request, _ in found})
    likely = [tag for tag in times if len(times[tag]) > answered / 2]
    return max(likely, key=lambda tag: median(times[tag]), default="")


def _some_requests(table: Table, mode: Mode) -> list[RenderedRequest]:
    stride = max(1, table.rows // _PROBED_ROWS)
    rendered = []
    for partition in table.partitions(mode.columns):
        for position in range(-partition.start % stride, len(partition), stride):
            if position not in partition.failures:
                rendered.append(render_row(mode, partition.slice(position, position + 1).records()[0]))
    return [request for request in rendered if isinstance(request, RenderedRequest)]
