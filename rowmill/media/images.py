"""A row's images: known by their content when the run is planned, and loaded again only when the row is asked."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from rowmill._util.files import Location
from rowmill.data import input_folder
from rowmill.errors import EngineDown, RowError, StorageError
from rowmill.job.settings import ImageSettings, InputSettings
from rowmill.media.image_codec import from_data_url, is_data_url, opened, to_data_url, upright_rgb
from rowmill.media.image_sources import ImageSources, is_web, read_file, shown, within_limit

if TYPE_CHECKING:
    from PIL.Image import Image

_READERS = 16

Messages = list[dict[str, Any]]


class ImageResolver:
    """Turns the cells of `image_column` into digests, and into the places where their content can be read again."""

    def __init__(self, settings: ImageSettings, source: InputSettings, scratch: Path) -> None:
        self._settings = settings
        self._input = source
        self._saved = scratch / "images"
        # Datasets often ask several questions of one image.
        self._from_reference = lru_cache(maxsize=4096)(self._read_reference)
        self._ahead: dict[str, tuple[str, str] | RowError] = {}

    def read_ahead(self, cells: Iterable[Any]) -> None:
        """Reads the files that these cells name, many at once, for the calls of `resolve` that follow."""
        values = (_unwrapped(value) for cell in cells for value in _several(cell))
        references = list({value for value in values if value and isinstance(value, str) and not is_data_url(value)})
        pool = ThreadPoolExecutor(_READERS)
        try:
            self._ahead = dict(zip(references, pool.map(self._outcome, references), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def resolve(self, cell: Any) -> tuple[list[str], bytes | None]:
        """The digests of the cell's images in order, and `Request.attachments`. Raises RowError."""
        images = [image for value in _several(cell) if (image := self._one(value))]
        return [digest for digest, _ in images], orjson.dumps(dict(images)) if images else None

    @cached_property
    def _sources(self) -> ImageSources:
        return ImageSources(self._settings.access, _base_folder(self._input))

    def _one(self, value: Any) -> tuple[str, str] | None:
        value = _unwrapped(value)
        if value is None or value in ("", b""):
            return None
        if isinstance(value, bytes):
            return self._save(value, "the cell's content")
        if not isinstance(value, str):
            raise RowError("broken image", f"{shown(repr(value))} is not a path, a URL, a data URL or bytes.")
        if is_data_url(value):
            return self._save(from_data_url(value), "the data URL")
        outcome = self._ahead.get(value) or self._outcome(value)
        if isinstance(outcome, RowError):
            raise RowError(*outcome.failure)
        return outcome

    def _outcome(self, reference: str) -> tuple[str, str] | RowError:
        try:
            return self._from_reference(reference)
        except UnicodeError:
            return RowError("missing image", f"{shown(reference)} is not a path.")
        except RowError as error:
            # A new one, since its traceback holds the file's content.
            return RowError(*error.failure)

    def _read_reference(self, reference: str) -> tuple[str, str]:
        reference.encode()
        place = self._sources.locate(reference)
        if is_web(place):
            # Kept, because a web address may expire or answer differently the second time.
            return self._save(self._sources.fetch(place), place)
        content = read_file(place, self._settings.storage_options)
        with opened(content, place):
            return _digest(content), place

    def _save(self, content: bytes, name: str) -> tuple[str, str]:
        with opened(within_limit(content, name), name):
            digest = _digest(content)
        path = self._saved / digest[:2] / digest
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(uuid.uuid4().hex)
            temporary.write_bytes(content)
            temporary.replace(path)
        return digest, str(path)


def inline_images(messages: Messages, attachments: bytes | None, settings: ImageSettings) -> Messages:
    """The messages with each image part as an OpenAI `image_url` that holds a data URL. Blocks. Raises RowError."""
    places = orjson.loads(attachments or b"{}")

    def inline(part: Any) -> Any:
        if not _is_ours(part):
            return part
        return {"type": "image_url", "image_url": {"url": to_data_url(*_content(part["digest"], places, settings))}}

    return [
        message | {"content": [inline(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def load_image(part: dict[str, Any], attachments: bytes | None, settings: ImageSettings) -> "Image":
    """The upright RGB pixels of a message's image part: one of ours, or a data URL. Blocks. Raises RowError."""
    if _is_ours(part):
        content, name = _content(part["digest"], orjson.loads(attachments or b"{}"), settings)
    else:
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        if not (isinstance(url, str) and is_data_url(url)):
            raise RowError("forbidden image", "a message can hold an image only as a data URL. Use image_column.")
        content, name = from_data_url(url), "the data URL"
    with opened(content, name) as image:
        return upright_rgb(image)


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


def _is_ours(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image" and isinstance(part.get("digest"), str)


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
    return value.strip() if isinstance(value, str) else value


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _content(digest: str, places: dict[str, str], settings: ImageSettings) -> tuple[bytes, str]:
    if digest not in places:
        raise RowError("missing image", "a message names an image that is not in image_column.")
    try:
        content = read_file(places[digest], settings.storage_options)
    except StorageError as error:
        raise EngineDown(str(error)) from error
    if _digest(content) != digest:
        raise RowError("changed image", f"{shown(places[digest])} changed during the run. Run again.")
    return content, "the row's image" if places[digest].endswith(digest) else places[digest]
