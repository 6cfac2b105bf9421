"""A row's images: known by their content when the run is planned, and loaded again only when the row is asked."""

import base64
import binascii
import hashlib
import io
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

import orjson

from rowmill import datasets
from rowmill.errors import EngineDown, RowError, StorageError
from rowmill.image_sources import ImageSources, is_web, read_file, shown, within_limit
from rowmill.job import Job

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SERVERS_TAKE = ("PNG", "JPEG", "WEBP")
_MAX_PIXELS = 80_000_000

Messages = list[dict[str, Any]]


class ImageResolver:
    """Turns the cells of `image_column` into digests, and into the places where their content can be read again."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job = job
        self._parked = scratch / "images"
        # Datasets often ask several questions of one image.
        self._from_reference = lru_cache(maxsize=4096)(self._read_reference)

    def resolve(self, cell: Any) -> tuple[list[str], bytes | None]:
        """The digests of the cell's images in order, and `Request.attachments`. Raises RowError."""
        images = [image for value in _several(cell) if (image := self._one(value))]
        return [digest for digest, _ in images], orjson.dumps(dict(images)) if images else None

    @cached_property
    def _sources(self) -> ImageSources:
        return ImageSources(self._job, datasets.input_folder(self._job).url)

    def _one(self, value: Any) -> tuple[str, str] | None:
        if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            value = value.strip()
        if value is None or value in ("", b""):
            return None
        if isinstance(value, bytes):
            return self._park(value, "the cell's content")
        if not isinstance(value, str):
            raise RowError(f"broken image: {shown(repr(value))} is not a path, a URL, a data URL or bytes.")
        if _is_data_url(value):
            return self._park(_from_data_url(value), "the data URL")
        try:
            return self._from_reference(value)
        except UnicodeError:
            raise RowError(f"missing image: {shown(value)} is not a path.") from None

    def _read_reference(self, reference: str) -> tuple[str, str]:
        reference.encode()
        place = self._sources.locate(reference)
        if is_web(place):
            # Kept, because a web address may expire or answer differently the second time.
            return self._park(self._sources.fetch(place), place)
        content = read_file(place, self._job)
        with _opened(content, place):
            return _digest(content), place

    def _park(self, content: bytes, name: str) -> tuple[str, str]:
        with _opened(within_limit(content, name), name):
            digest = _digest(content)
        path = self._parked / digest[:2] / digest
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(uuid.uuid4().hex)
            temporary.write_bytes(content)
            temporary.replace(path)
        return digest, str(path)


def inline_images(messages: Messages, attachments: bytes | None, job: Job) -> Messages:
    """The messages with each image part as an OpenAI `image_url` that holds a data URL. Blocks. Raises RowError."""
    places = orjson.loads(attachments or b"{}")

    def inline(part: Any) -> Any:
        if not _is_ours(part):
            return part
        return {"type": "image_url", "image_url": {"url": _data_url(*_content(part["digest"], places, job))}}

    return [
        message | {"content": [inline(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def load_image(part: dict[str, Any], attachments: bytes | None, job: Job) -> "Image":
    """The upright RGB pixels of a message's image part: one of ours, or a data URL. Blocks. Raises RowError."""
    if _is_ours(part):
        content, name = _content(part["digest"], orjson.loads(attachments or b"{}"), job)
    else:
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        if not (isinstance(url, str) and _is_data_url(url)):
            raise RowError("forbidden image: a message can hold an image only as a data URL. Use image_column.")
        content, name = _from_data_url(url), "the data URL"
    with _opened(content, name) as image:
        return _upright_rgb(image)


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


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _content(digest: str, places: dict[str, str], job: Job) -> tuple[bytes, str]:
    if digest not in places:
        raise RowError("missing image: a message names an image that is not in image_column.")
    try:
        content = read_file(places[digest], job)
    except StorageError as error:
        raise EngineDown(str(error)) from error
    if _digest(content) != digest:
        raise RowError(f"changed image: {shown(places[digest])} changed during the run. Run again.")
    return content, "the row's image" if places[digest].endswith(digest) else places[digest]


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        content = unquote_to_bytes(data)
        if header.lower().endswith(";base64"):
            return base64.b64decode(content + b"==", altchars=b"-_")
    except (binascii.Error, UnicodeError) as error:
        raise RowError(f"broken image: the data URL cannot be decoded: {error}") from None
    return content


def _data_url(content: bytes, name: str) -> str:
    with _opened(content, name) as image:
        # Decoded here, since a server may answer a torn file with an error that looks like its own fault.
        image.load()
        kind = image.format
        if kind not in _SERVERS_TAKE or image.mode not in ("RGB", "L") or _needs_work(image):
            kind = "JPEG" if kind in ("JPEG", "MPO") else "PNG"
            buffer = io.BytesIO()
            _upright_rgb(image).save(buffer, kind, quality=95, compress_level=1)
            content = buffer.getvalue()
    return f"data:image/{str(kind).lower()};base64,{base64.b64encode(content).decode()}"


def _needs_work(image: "Image") -> bool:
    from PIL.ExifTags import Base

    turned = image.getexif().get(Base.Orientation, 1) != 1
    return turned or image.has_transparency_data or getattr(image, "is_animated", False)


def _upright_rgb(image: "Image") -> "Image":
    """What a viewer shows: turned as the camera noted, on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # A plain conversion clips 16-bit grey to white.
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(content: bytes, name: str) -> Iterator["Image"]:
    """Reads only the header. A failure to decode the rest, inside the block, is a RowError too."""
    from PIL import Image

    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise RowError(
            f"broken image: {shown(name)} is over {_MAX_PIXELS // 10**6} megapixels. Scale it down."
        ) from None
    except Image.UnidentifiedImageError:
        raise RowError(f"broken image: {shown(name)} is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise RowError(f"broken image: {shown(name)}: {error}") from None
