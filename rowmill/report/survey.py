"""One pass over the output's rows, for what the report shows of them: a few samples, and token lengths."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow.compute as pc

from rowmill._util.secrets import redact
from rowmill.data import Table

_SAMPLES = 10
_FAILED_SAMPLES = 3
_MOST_COLUMNS = 8
_MOST_ITEMS = 8
_MOST_CHARACTERS = 600
_MOST_BINS = 40
# A secret must be whole when it is looked for, so text is cut well past what is shown, and again afterwards.
_SEARCHED_CHARACTERS = 8192


@dataclass(frozen=True)
class SampleRow:
    place: str
    input: dict[str, str]
    answer: dict[str, str]
    error: str


@dataclass(frozen=True)
class Survey:
    """Always small."""

    samples: list[SampleRow] = field(default_factory=list)
    lengths: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A histogram of tokens for `prompt` and for `completion`."""


def survey(table: Table, inputs: Sequence[str], answers: Sequence[str], error: str, counted: str | None) -> Survey:
    """Samples are spread evenly, with the first failed rows among them. `counted` is the answer that has lengths."""
    inputs, answers = list(inputs)[:_MOST_COLUMNS], list(answers)[-_MOST_COLUMNS:]
    tokens = {side: f"{counted}_{side}_tokens" for side in ("prompt", "completion") if counted}
    lengths: dict[str, Counter[int]] = {side: Counter() for side in tokens}
    spread = {(table.rows - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)}
    failed: list[int] = []
    samples = []
    for partition in table.partitions([*inputs, *answers, error, *tokens.values()]):
        for side, counter in lengths.items():
            counts = pc.value_counts(partition.cells[tokens[side]].drop_null())
            counter.update(dict(zip(*(column.to_pylist() for column in counts.flatten()), strict=True)))
        failed += [partition.ids[index] for index in islice(partition.failures, _FAILED_SAMPLES - len(failed))]
        for row in sorted(row for row in {*spread, *failed} if row in partition.ids):
            index = row - partition.start
            [record] = partition.slice(index, index + 1).records()
            shown = {name: _shown(record.get(name)) for name in (*inputs, *answers, error)}
            answer = {name: shown[name] for name in ([counted] if counted else answers)}
            samples.append(SampleRow(table.place(row), {name: shown[name] for name in inputs}, answer, shown[error]))
    return Survey(samples, {side: _histogram(counter) for side, counter in lengths.items() if any(counter)})


def _shown(value: Any) -> str:
    if value is None:
        return ""
    value = _abridged(value)
    text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _abridged(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    if isinstance(value, str):
        return value[:_SEARCHED_CHARACTERS]
    if isinstance(value, dict):
        return {str(name): _abridged(inner) for name, inner in value.items()}
    if isinstance(value, list):
        first = [float(f"{item:.4g}") if type(item) is float else _abridged(item) for item in value[:_MOST_ITEMS]]
        return [*first, f"… {len(value):,} in all"] if len(value) > _MOST_ITEMS else first
    return value


def _histogram(lengths: Counter[int]) -> dict[str, Any]:
    least, most, total = min(lengths), max(lengths), lengths.total()
    width = (most - least) // _MOST_BINS + 1
    counts = [0] * ((most - least) // width + 1)
    below, median = 0, least
    for length, rows in sorted(lengths.items()):
        counts[(length - least) // width] += rows
        if 2 * below < total:
            median = length
        below += rows
    return {"least": least, "median": median, "most": most, "width": width, "counts": counts}
