"""Looks at one column of an answer file, to learn whether the file is worth reading."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util.files import Location

# A probe takes two requests or more, and a whole file takes one.
SMALLEST_PROBED = 1 << 20


@dataclass(frozen=True)
class Probe:
    """A part of a file cannot be checked against the file's digest, so a probe only ever rules a file out.

    If damage makes it do so wrongly, nothing is lost: no answer is taken from a damaged file anyway.
    """

    column: str
    matches: Callable[[pa.Array], bool]
    """Whether any of these values is wanted."""

    def rules_out(self, file: Location, size: int) -> bool:
        """False for a file that is gone or cannot be parsed: whoever reads it whole finds out which."""
        if size < SMALLEST_PROBED:
            return False
        try:
            source = pq.ParquetFile(_RangedFile(file, size), pre_buffer=False, page_checksum_verification=True)
            rows = 0
            for group in range(source.num_row_groups):
                values = source.read_row_group(group, [self.column], use_threads=False)[self.column]
                if any(map(self.matches, values.chunks)):
                    return False
                rows += len(values)
            return rows == source.metadata.num_rows
        except (OSError, ValueError, KeyError, pa.ArrowException):
            return False


class _RangedFile(io.RawIOBase):
    """Each read is one request, with `Location`'s retries. fsspec's own files have none, and read ahead."""

    def __init__(self, file: Location, size: int) -> None:
        self._file, self._size, self._at = file, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._size}[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, end = self._at, self._size if size < 0 else self._at + size
        content = self._file.read_range(start, end) if 0 <= start < end <= self._size else b""
        if len(content) != end - start:
            raise OSError(f"{self._file}: bytes {start} to {end} are not there")
        self._at = end
        return content
