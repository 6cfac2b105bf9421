"""How a step's labels and scores are spread. Free text and vectors have no spread."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util.secrets import redact
from rowmill.data import Table
from rowmill.data.schema import is_list

_MOST_COLUMNS = 12
_SHOWN_LABELS = 12
_MOST_LABELS = 1000
_LABEL_CHARACTERS = 80
# A secret must be whole when it is looked for.
_COMPARED_CHARACTERS = 1000
_BINS = 20
# Fewer answers than this may well be all the same.
_ENOUGH_TO_TELL = 10


@dataclass(frozen=True)
class Spread:
    column: str
    """With the path to a field or to a list's items, as in `review.stars` or `votes[]`."""
    values: int
    labels: list[tuple[str, int]] = field(default_factory=list)
    """Each with its count. The rarest are left out."""
    bins: list[tuple[float, float, int]] = field(default_factory=list)
    """For numbers too many to list: the start, the end and the count of each."""
    numbers: tuple[float, float, float] | None = None
    """The least, the mean and the most."""

    @property
    def others(self) -> int:
        return self.values - sum(count for _, count in self.labels) if self.labels else 0

    @property
    def is_all_the_same(self) -> bool:
        return self.values >= _ENOUGH_TO_TELL and len(self.labels) == 1 and not self.others


def spreads(table: Table, columns: Sequence[str]) -> list[Spread]:
    tallies: dict[str, _Tally] = {}
    for partition in table.partitions(columns):
        for column in columns:
            for path, values in _leaves(column, partition.cells[column]):
                if path in tallies or len(tallies) < _MOST_COLUMNS:
                    tallies.setdefault(path, _Tally()).add(values.drop_null())
        if all(tally.is_free_text for tally in tallies.values()):
            break
    return [spread for path, tally in tallies.items() if (spread := tally.spread(path))]


def _leaves(path: str, values: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    kind = values.type
    if pa.types.is_struct(kind):
        for inner, cells in zip(kind, values.flatten(), strict=True):
            yield from _leaves(f"{path}.{inner.name}", cells)
    elif is_list(kind) and path.endswith("_probabilities") and pa.types.is_floating(kind.value_type):
        flat = pa.table({"row": pc.list_parent_indices(values), "p": pc.list_flatten(values)})
        yield f"{path}, the highest", flat.group_by("row").aggregate([("p", "max")])["p_max"]
    elif is_list(kind):
        if not pa.types.is_floating(kind.value_type):
            yield from _leaves(f"{path}[]", pc.list_flatten(values))
    elif kind in (pa.string(), pa.bool_()) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        yield path, values


class _Tally:
    def __init__(self) -> None:
        self.is_free_text = False
        self._counts: Counter[str | bool | float] = Counter()
        self._extremes: list[float] = []
        self._sum = 0.0

    def add(self, values: pa.ChunkedArray) -> None:
        if self.is_free_text or not len(values):
            return
        if values.type == pa.string():
            values = pc.utf8_slice_codeunits(values, 0, _COMPARED_CHARACTERS)
        elif values.type != pa.bool_():
            values = self._add_numbers(values.to_numpy().astype(np.float64))
        counts = pc.value_counts(values)
        self._counts.update(dict(zip(*(column.to_pylist() for column in counts.flatten()), strict=True)))
        self.is_free_text = not self._extremes and len(self._counts) > _MOST_LABELS

    def _add_numbers(self, numbers: np.ndarray) -> pa.Array:
        """Returns them to 12 bits, so that there are only so many to count."""
        numbers = numbers[np.isfinite(numbers)]
        if len(numbers):
            self._extremes = [min([numbers.min(), *self._extremes]), max([numbers.max(), *self._extremes])]
            self._sum += float(numbers.sum())
        mantissas, exponents = np.frexp(numbers)
        return pa.array(np.ldexp(np.round(mantissas * 4096) / 4096, exponents))

    def spread(self, path: str) -> Spread | None:
        total = self._counts.total()
        if self.is_free_text or not total:
            return None
        if self._extremes:
            return self._of_numbers(path, total)
        common = self._counts.most_common(_SHOWN_LABELS)
        is_text = isinstance(common[0][0], str)
        if is_text and (len(self._counts) == total or 2 * sum(count for _, count in common) < total):
            return None
        return Spread(path, total, [(_label(value), count) for value, count in common])

    def _of_numbers(self, path: str, total: int) -> Spread:
        least, most = map(float, self._extremes)
        numbers, counts = (least, self._sum / total, most), sorted((float(one), n) for one, n in self._counts.items())
        if least == most:
            return Spread(path, total, [(f"{least:g}", total)], numbers=numbers)
        if len(counts) <= _SHOWN_LABELS and most - least >= 1 and max(-least, most) <= 4096:
            return Spread(path, total, [(f"{value:.4g}", count) for value, count in counts], numbers=numbers)
        values, weights = zip(*counts, strict=True)
        edges = np.linspace(least, most, _BINS + 1)
        heights, _ = np.histogram(np.clip(values, least, most), edges, weights=weights)
        bins = list(zip(edges.tolist(), edges[1:].tolist(), heights.tolist(), strict=False))
        return Spread(path, total, bins=bins, numbers=numbers)


def _label(value: object) -> str:
    text = redact(value) if isinstance(value, str) else str(value).lower()
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[:_LABEL_CHARACTERS]}…"
