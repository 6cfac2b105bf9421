"""A row's files: known by their content when the run is planned, and loaded again only when the row is asked."""

import hashlib
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import orjson

from rowmill._util.files import Location
from rowmill.data import input_folder
from rowmill.errors import EngineDown, RowError, StorageError
from rowmill.job.settings import ImageSettings, InputSettings
from rowmill.media.data_urls import from_data_url, is_data_url
from rowmill.media.medium import Medium, shown
from rowmill.media.sources import Sources, is_web, read_file


class File(NamedTuple):
    digest: str
    place: str
    """Where its content can be read again."""
    size: int


class Resolver(ABC):
    """Turns the cells of a column of images or audio into files."""

    medium: ClassVar[Medium]

    def __init__(self, settings: ImageSettings, source: InputSettings, scratch: Path) -> None:
        self._settings = settings
        self._input = source
        self._saved = scratch / self.medium.name
        # Datasets often ask several questions of one file.
        self._from_reference = lru_cache(maxsize=4096)(self._read_reference)
        self._ahead: dict[str, File | RowError] = {}
        self._uploaded: set[str] = set()

    def read_ahead(self, cells: Iterable[Any]) -> None:
        """Reads the files that these cells name, many at once, for the calls of `files` that follow."""
        values = (_unwrapped(value) for cell in cells for value in _several(cell))
        references = list({value for value in values if value and isinstance(value, str) and not is_data_url(value)})
        pool = ThreadPoolExecutor(self.medium.readers)
        try:
            self._ahead = dict(zip(references, pool.map(self._outcome, references), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def files(self, cell: Any) -> list[File]:
        """In order. Raises RowError."""
        return [file for value in _several(cell) if (file := self._one(value))]

    @abstractmethod
    def _check(self, content: bytes, name: str) -> None:
        """Raises RowError for a file whose header already shows that it is of no use."""

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self._settings.access, _base_folder(self._input), self.medium)

    def _one(self, value: Any) -> File | None:
        value = _unwrapped(value)
        if value is None or value in ("", b""):
            return None
        if isinstance(value, bytes):
            return self._save(value, "the cell's content")
        if not isinstance(value, str):
            raise self.medium.error(
                "broken",
                f"{shown(repr(value))} is not a path, a URL, a data URL or bytes. Give a file, not its decoded values.",
            )
        if is_data_url(value):
            return self._save(from_data_url(value, self.medium), "the data URL")
        outcome = self._ahead.get(value) or self._outcome(value)
        if isinstance(outcome, RowError):
            raise RowError(*outcome.failure)
        return outcome

    def _outcome(self, reference: str) -> File | RowError:
        try:
            return self._as_written_or_stripped(reference)
        except UnicodeError:
            return self.medium.error("missing", f"{shown(reference)} is not a path.")
        except RowError as error:
            # A new one, since its traceback holds the file's content.
            return RowError(*error.failure)

    def _as_written_or_stripped(self, reference: str) -> File:
        """Spaces around a path are usually stray, but a folder can hold both `a.wav` and ` a.wav`."""
        if reference != reference.strip() and not is_web(reference.lstrip()):
            try:
                return self._from_reference(reference)
            except RowError as error:
                if error.failure.kind == f"broken {self.medium.name}":
                    raise
        return self._from_reference(reference.strip())

    def _read_reference(self, reference: str) -> File:
        reference.encode()
        place = self._sources.locate(reference)
        if is_web(place):
            # Kept, because a web address may expire or answer differently the second time.
            return self._save(self._sources.fetch(place), place)
        content = read_file(place, self._settings.storage_options, self.medium)
        self._check(content, place)
        return File(_digest(content), place, len(content))

    def _save(self, content: bytes, name: str) -> File:
        self._check(self.medium.within_limit(content, name), name)
        digest = _digest(content)
        if folder := self._settings.saved_in:
            if digest not in self._uploaded:
                (Location.of(folder, self._settings.storage_options) / digest).write(content)
                self._uploaded.add(digest)
            return File(digest, f"{folder}/{digest}", len(content))
        path = self._saved / digest[:2] / digest
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(uuid.uuid4().hex)
            temporary.write_bytes(content)
            temporary.replace(path)
        return File(digest, str(path), len(content))


def attachments_of(files: Iterable[File]) -> bytes:
    return orjson.dumps({file.digest: file.place for file in files})


def read_again(digest: str, attachments: bytes | None, settings: ImageSettings, medium: Medium) -> tuple[bytes, str]:
    """The content that has this digest, and its name for messages. Blocks. Raises RowError or EngineDown."""
    place = orjson.loads(attachments or b"{}").get(digest)
    if place is None:
        raise medium.error("missing", f"a message names an {medium.name} that is not in {medium.name}_column.")
    try:
        content = read_file(place, settings.storage_options, medium)
    except StorageError as error:
        raise EngineDown(str(error)) from error
    if _digest(content) != digest:
        raise medium.error("changed", f"{shown(place)} changed during the run. Run again.")
    return content, f"the row's {medium.name}" if place.endswith(digest) else place


def _base_folder(source: InputSettings) -> str:
    """What relative paths start from: the input's folder, or the working folder for rows in memory."""
    if source.in_memory:
        return os.getcwd()
    folder = input_folder(source)
    if folder.is_local or is_web(source.path):
        return folder.url
    # With the host and the user of the job's URL, which fsspec leaves out of a path.
    path = Location.of(source.path, source.storage_options).path
    return source.path.rstrip("/").removesuffix(path.removeprefix(folder.path.rstrip("/")))


def _several(cell: Any) -> list[Any]:
    # A CSV cell can hold a list only as JSON.
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            cell = orjson.loads(cell)
        except orjson.JSONDecodeError:
            return [cell]
    return cell if isinstance(cell, list) else [cell]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and (value.isspace() or is_data_url(value.lstrip())):
        return value.strip()
    return value


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
