"""A scratch file of byte strings, so that DuckDB sorts and joins small offsets however large the values are."""

import os
from collections.abc import Iterable
from pathlib import Path


def read_blobs(path: str | Path, offsets: Iterable[int | None], sizes: Iterable[int | None]) -> list[bytes | None]:
    """The value at each offset; None where there is no offset."""
    with open(path, "rb") as file:
        descriptor, read = file.fileno(), os.pread
        return [
            None if at is None else read(descriptor, size or 0, at) for at, size in zip(offsets, sizes, strict=True)
        ]
