"""An image's bytes, as pixels and as a data URL."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rowmill.errors import RowError
from rowmill.media.medium import shown

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SERVERS_TAKE = ("PNG", "JPEG", "WEBP")
_MAX_PIXELS = 80_000_000


def to_data_url(content: bytes, name: str) -> str:
    with opened(content, name) as image:
        # Decoded here, since a server may answer a torn file with an error that looks like its own fault.
        image.load()
        kind = image.format
        if kind not in _SERVERS_TAKE or image.mode not in ("RGB", "L") or _needs_work(image):
            kind = "JPEG" if kind in ("JPEG", "MPO") else "PNG"
            buffer = io.BytesIO()
            upright_rgb(image).save(buffer, kind, quality=95, compress_level=1)
            content = buffer.getvalue()
    return f"data:image/{str(kind).lower()};base64,{base64.b64encode(content).decode()}"


def _needs_work(image: "Image") -> bool:
    from PIL.ExifTags import Base

    turned = image.getexif().get(Base.Orientation, 1) != 1
    return turned or image.has_transparency_data or getattr(image, "is_animated", False)


def upright_rgb(image: "Image") -> "Image":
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
def opened(content: bytes, name: str) -> Iterator["Image"]:
    """Reads only the header. A failure to decode the rest, inside the block, is a RowError too."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise RowError(
            "broken image", f"{shown(name)} is over {_MAX_PIXELS // 10**6} megapixels. Scale it down."
        ) from None
    except UnidentifiedImageError:
        raise RowError("broken image", f"{shown(name)} is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise RowError("broken image", f"{shown(name)}: {error}") from None
