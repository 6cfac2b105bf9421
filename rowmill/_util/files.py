"""Paths on any fsspec file system, with only the operations that are literal, uncached and atomic on all of them."""

import errno
import logging
import os
import posixpath
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rowmill._util import secrets
from rowmill._util.access import Readers
from rowmill._util.scratch import replacing
from rowmill.errors import BadJob, RowmillError, StorageError, missing_extra

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_PAUSES: tuple[float, ...] = (0.2, 0.5, 1, 2, 4, 8, 15, 30)
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST)
# s3fs sends a smaller file in one request.
LARGE_UPLOAD_BYTES = 100 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def options_for(protocol: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """`storage_options` are one mapping for all, or a mapping for each protocol."""
    options = dict(storage_options or {})
    if options and all(name in (*fsspec.available_protocols(), "postgresql") for name in options):
        return options.get(protocol, {})
    return options


@dataclass(frozen=True)
class Location:
    """A file or folder. I/O is retried, then raises StorageError; only a missing file raises FileNotFoundError."""

    fs: Any = field(compare=False, repr=False)
    path: str
    limits: frozenset[Readers] = field(default=frozenset(), compare=False, repr=False)
    """What is written here, or under here, can be read by nobody whom one of these leaves out."""

    @classmethod
    def of(cls, url: str | Path, storage_options: Mapping[str, Any] | None = None) -> "Location":
        """`storage_options` go to remote file systems."""
        url = str(url)
        if "://" not in url:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(url)))
        protocol = url.partition("://")[0]
        options = options_for(protocol, storage_options)
        try:
            # The listing cache hides other processes' writes.
            cache = {} if protocol.startswith("http") else {"use_listings_cache": False}
            fs, path = fsspec.url_to_fs(url, **secrets.reveal(options) | cache)
            return cls(fs, path.rstrip("/"))  # gcsfs keeps a folder's last slash, and s3fs does not.
        except ImportError as error:
            if protocol in _EXTRAS:
                raise missing_extra(f"{protocol}://", _EXTRAS[protocol]) from error
            raise BadJob(f"{secrets.redact(url)}: {error}") from error
        except (ValueError, TypeError) as error:
            raise BadJob(secrets.redact(f"{url}: {error}. Check the URL and storage_options.")) from error

    def __str__(self) -> str:
        """Fit for messages: short when it is under the working folder, and without credentials."""
        if self.is_local and Path(self.path).is_relative_to(Path.cwd()):
            return os.path.relpath(self.path)
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def url(self) -> str:
        return self.path if self.is_local else secrets.redact(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path))

    def as_private_as(self, *others: "Location") -> "Location":
        """With the limits of these, and of their permissions as they are now. A bucket has its own rules."""
        found = {readers for other in others if other.is_local and (readers := Readers.of(other.path))}
        return replace(self, limits=self.limits.union(found, *(other.limits for other in others)))

    def open(self) -> IO[bytes]:
        return self._retry("read", lambda: self.fs.open(self.path, "rb"))

    def read(self) -> bytes:
        return self._retry("read", lambda: self.fs.cat_file(self.path))

    def read_range(self, start: int, end: int) -> bytes:
        return self._retry("read", lambda: self.fs.cat_file(self.path, start=start, end=end))

    def download(self, path: Path) -> None:
        self._retry("read", lambda: self.fs.get_file(self.path, str(path)))

    def info(self) -> dict[str, Any]:
        return self._retry("find", lambda: self.fs.info(self.path))

    def list(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of what this folder holds, by name. A missing folder is empty."""
        try:
            entries = self._retry("list", self._entries)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(e["name"].rstrip("/")): e for e in entries if e["name"].rstrip("/") != self.path}

    def write(self, content: bytes | Path, before_replacing: Callable[[], None] | None = None) -> None:
        """Replaces the file with these bytes, or that local file's: a reader sees the old or the new, never a part.

        `before_replacing` is called as late as can be: after the slow part of the work, and again on a retry.
        """
        try:
            self._retry("write", lambda: self._write(content, before_replacing))
        except FileNotFoundError as error:
            raise StorageError(f"{self}: cannot write: {error}. Create the bucket or folder first.") from error

    def delete(self) -> None:
        try:
            self._retry("delete", lambda: self.fs.rm_file(self.path))
        except FileNotFoundError:
            return

    def discard(self) -> None:
        """Deletes a file that is not worth failing for, as where a bucket lets nothing be deleted."""
        try:
            self.delete()
        except StorageError as error:
            log.warning("%s could not be deleted: %s", self, secrets.redact(str(error.__cause__)))

    def failure(self, verb: str, error: Exception) -> StorageError:
        remedy = "Free some space" if getattr(error, "errno", 0) == errno.ENOSPC else "Restore access"
        return StorageError(f"{self._cause(verb, error)}. {remedy} and run again: stored answers are kept.")

    def _cause(self, verb: str, error: Exception) -> str:
        return secrets.redact(f"{self}: cannot {verb}: {error or type(error).__name__}")

    def _entries(self) -> Any:
        self.fs.invalidate_cache(self.path)
        return self.fs.ls(self.path, detail=True)

    def _write(self, content: bytes | Path, before_replacing: Callable[[], None] | None = None) -> None:
        # `with fs.open(path, "wb")` would commit a truncated object over the old one on an exception.
        announce = before_replacing or (lambda: None)
        if self.is_local:
            with replacing(Path(self.path), self.limits) as temporary:
                if isinstance(content, bytes):
                    temporary.write_bytes(content)
                else:
                    shutil.copyfile(content, temporary)
                announce()
            return
        if not self.fs.async_impl:  # Object stores have no folders.
            self.fs.makedirs(self.parent.path, exist_ok=True)
        if isinstance(content, bytes):
            announce()
            self.fs.pipe_file(self.path, content)
        elif not self.fs.async_impl or (before_replacing and content.stat().st_size >= LARGE_UPLOAD_BYTES):
            self._upload_then_commit(content, announce)
        else:
            announce()
            self.fs.put_file(str(content), self.path)

    def _upload_then_commit(self, content: Path, before_commit: Callable[[], None]) -> None:
        target = self.fs.open(self.path, "wb", autocommit=False)
        try:
            with target, content.open("rb") as source:
                shutil.copyfileobj(source, target)
            before_commit()
            target.commit()
        except BaseException:
            with suppress(Exception):
                target.discard()
            raise

    def _retry(self, verb: str, operation: Callable[[], T]) -> T:
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return operation()
            except (FileNotFoundError, RowmillError):
                raise
            except Exception as error:  # Object stores raise their own clients' errors, which share no base class.
                pause = None if _is_lasting(error) else next(pauses, None)
                if pause is None:
                    raise self.failure(verb, error) from error
                cause = self._cause(verb, error)
                log.log(logging.WARNING if pause >= 1 else logging.DEBUG, "%s. Trying again in %g s.", cause, pause)
                time.sleep(pause)


def _is_lasting(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError | TypeError)
        or getattr(error, "errno", None) in _LASTING
        or type(error).__name__ == "NoCredentialsError"
    )
