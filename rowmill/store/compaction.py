"""Keeps the number of answer files small."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.errors import StorageError
from rowmill.store.model_cache import Damaged, ModelCache

log = logging.getLogger(__name__)

FAN_IN = 8
_SMALLEST_TIER = 256 << 10
_FINAL_SIZE = 16 << 20
_MOST_BYTES = 64 << 20
_COPY = ["key", "max_tokens", "round", "written", "checkpoint"]

Keep = Callable[[pa.Table], np.ndarray]


def compact(cache: ModelCache, files: Mapping[str, int] | None = None) -> dict[str, int]:
    """Merges files of like size, so that an answer is rewritten only a few times. Returns the files that are left.

    Compaction only tidies, so a store that fails meanwhile costs a warning and nothing else.
    """
    left = dict(files or {})
    try:
        left = cache.files() if files is None else left
        while group := _crowded(left):
            written = rewrite(cache, group)
            left = {name: size for name, size in left.items() if name not in group} | written
    except StorageError as error:
        log.warning("The store's small files were not merged: %s", error)
    return left


def rewrite(cache: ModelCache, names: Sequence[str], keep: Keep | None = None) -> dict[str, int]:
    """Writes the files' answers as one file, and only then deletes the files that it read whole.

    `keep` gets the key, max_tokens, round, written and checkpoint columns, and says which rows stay.
    """
    sources: dict[str, pq.ParquetFile] = {}
    for name in names:
        with suppress(FileNotFoundError, Damaged):
            sources[name] = cache.read(name)
    if not sources:
        return {}
    copies = pa.concat_tables(source.read(_COPY) for source in sources.values())
    kept = _first_copies(copies) & (keep(copies) if keep else True)
    written = dict([cache.write(_filtered(list(sources.values()), kept))]) if kept.any() else {}
    for name in sources:
        (cache.folder / name).delete()
    return written


def _crowded(files: Mapping[str, int]) -> list[str]:
    tiers = defaultdict(list)
    for name, size in files.items():
        if size < _FINAL_SIZE:
            tiers[((size // _SMALLEST_TIER).bit_length() + 2) // 3].append(name)
    for names in tiers.values():
        if len(names) >= FAN_IN:
            totals = np.cumsum([files[name] for name in names])
            return names[: np.searchsorted(totals, _MOST_BYTES, side="right")]
    return []


def _first_copies(copies: pa.Table) -> np.ndarray:
    """A crash between a compaction's write and its deletes leaves the same answer in two files."""
    numbered = copies.append_column("position", pa.array(np.arange(len(copies))))
    first = numbered.group_by(_COPY, use_threads=False).aggregate([("position", "min")])
    kept = np.zeros(len(copies), bool)
    kept[first["position_min"].to_numpy()] = True
    return kept


def _filtered(sources: list[pq.ParquetFile], kept: np.ndarray) -> Iterator[pa.RecordBatch]:
    start = 0
    for source in sources:
        for group in range(source.num_row_groups):
            table = source.read_row_group(group, use_threads=False)
            yield from table.filter(kept[start : start + len(table)]).to_batches()
            start += len(table)
