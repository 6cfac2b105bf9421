"""One input file's bytes: decompressed, and hashed as they are read."""

import bz2
import gzip
import hashlib
import io
import lzma
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from rowmill._util import secrets
from rowmill._util.files import Location
from rowmill.errors import InputRefused, StorageError
from rowmill.job.settings import InputSettings

BLOCK = 2**20
_HEAD = 4096
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): lambda raw: pa.CompressedInputStream(raw, "zstd"),
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}


class Source(ExitStack):
    """An open input file, and the settings to read it by.

    A reader takes the bytes either as a stream, with `read`, or whole, with `seekable`. It notes what it finds in
    `unit`, `has_header`, `schema` and `delimiter`. `sampling` says that only the first rows are wanted, and no digest.
    """

    def __init__(
        self,
        location: Location,
        settings: InputSettings,
        wanted: Sequence[str],
        scratch: Path,
        *,
        sampling: bool,
    ) -> None:
        super().__init__()
        self.location = location
        self.options = settings.options
        self.declared = settings.schema
        self.wanted = wanted
        """The columns that the job uses."""
        self.record_limit = settings.options.max_record_mb * 2**20
        self.name = str(location)
        self.unit = "line"
        """What messages call a record's position."""
        self.has_header = False
        self.schema: pa.Schema | None = None
        """The columns, if the file names them even when it has no rows."""
        self.delimiter: str | None = None
        self._scratch = scratch
        self._sampling = sampling
        self._unread = b""

    @property
    def digest(self) -> str:
        """The SHA-256 of the bytes read so far, before decompression."""
        return self._raw.hash.hexdigest()

    def place(self, line: int) -> str:
        return f"{self.name} {self.unit} {line}"

    def too_large(self, line: int, other_cause: str = "") -> InputRefused:
        cause = f"the record is larger than {self.options.max_record_mb} MiB"
        return InputRefused(
            f"{self.place(line)}: {cause}. {other_cause}If it is meant, raise input_options.max_record_mb."
        )

    def head(self) -> bytes:
        """The first bytes, which stay unread."""
        self._unread = self.read(_HEAD)
        return self._unread

    def read(self, size: int = BLOCK) -> bytes:
        """That many bytes, or fewer only at the end."""
        stream = self._stream
        data, self._unread = self._unread[:size], self._unread[size:]
        try:
            while len(data) < size and (more := stream.read(size - len(data))):
                data += more
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise self.damaged("compressed data", error) from error
        return data

    def seekable(self) -> IO[bytes]:
        """The file itself where that is cheap to seek in, else a decompressed copy in the scratch folder."""
        plain = self._stream is self._buffered and self._raw.file.seekable()
        if plain and (self.location.is_local or self._sampling):
            if not self._sampling:
                self._complete_digest()
            self._raw.file.seek(0)
            return self._raw.file
        copy = self.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        while block := self.read():
            copy.write(block)
        copy.seek(0)
        return copy

    def damaged(self, what: str, error: Exception) -> InputRefused:
        cause = " ".join(str(error).split()).rstrip(".")
        return InputRefused(f"{self.name}: its {what} cannot be read: {cause}. Copy or export the file again.")

    def _complete_digest(self) -> None:
        while self.read():
            pass

    @cached_property
    def _raw(self) -> "_Hashing":
        return _Hashing(self.enter_context(self.location.open()), self.name)

    @cached_property
    def _buffered(self) -> "io.BufferedReader[Any]":
        return io.BufferedReader(self._raw)

    @cached_property
    def _stream(self) -> Any:
        start = self._buffered.peek(16)
        for signatures, decompress in _DECOMPRESSORS.items():
            if start.startswith(signatures):
                return self.enter_context(decompress(self._buffered))
        return self._buffered


class _Hashing(io.RawIOBase):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.file = file
        self.hash = hashlib.sha256()
        self._name = name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self.file.read(len(buffer))
        except Exception as error:  # Object stores raise their own clients' errors, which share no base class.
            raise StorageError(secrets.redact(f"{self._name}: cannot read: {error}. Run again.")) from error
        self.hash.update(data)
        buffer[: len(data)] = data
        return len(data)
