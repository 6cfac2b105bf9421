"""The keys that each output uses, so that pruning can tell live answers from dead ones."""

import re
import time
from pathlib import Path

from rowmill._util.files import Location
from rowmill.store.model_cache import ModelCache
from rowmill.store.store import Store, digest_of

_FOLDER = "claims"
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-(\d+)\.parquet")


def add_gc_root(cache: ModelCache, output: str, plan_digest: str, keys: Path) -> None:
    """Made before asking, so that an unfinished run's answers are protected too. `keys` is Parquet, with `key`."""
    prefix = _prefix(output, plan_digest)
    earlier = [file for file, _ in gc_roots(cache) if file.name.startswith(prefix)]
    (cache.folder / _FOLDER / f"{prefix}{time.time_ns() // 1000}.parquet").write(keys)
    for file in earlier:
        file.delete()


def gc_roots(cache: ModelCache) -> list[tuple[Location, int]]:
    """Each root, with when it was made in microseconds."""
    folder = cache.folder / _FOLDER
    return [(folder / name, int(match[1])) for name in folder.list() if (match := _NAME.fullmatch(name))]


def has_gc_root(store: Store, output: str) -> bool:
    """Whether a run has planned this output."""
    start = _output_prefix(output)
    return any(file.name.startswith(start) for cache in store.model_caches() for file, _ in gc_roots(cache))


def remove_older_gc_roots(store: Store, output: str, plan_digest: str) -> None:
    """Once an output is published, its earlier versions need their answers no longer."""
    current = _prefix(output, plan_digest)
    for cache in store.model_caches():
        for file, _ in gc_roots(cache):
            if file.name.startswith(_output_prefix(output)) and not file.name.startswith(current):
                file.delete()


def _prefix(output: str, plan_digest: str) -> str:
    return f"{_output_prefix(output)}{plan_digest[:16]}-"


def _output_prefix(output: str) -> str:
    return f"{digest_of(output)[:16]}-"
