"""A row's images, for a server and for a model in this process."""

from typing import TYPE_CHECKING, Any

from rowmill.errors import RowError
from rowmill.job.settings import ImageSettings
from rowmill.media.data_urls import from_data_url, is_data_url
from rowmill.media.image_codec import opened, to_data_url, upright_rgb
from rowmill.media.medium import IMAGE
from rowmill.media.resolver import Resolver, read_again

if TYPE_CHECKING:
    from PIL.Image import Image

Messages = list[dict[str, Any]]


class ImageResolver(Resolver):
    medium = IMAGE

    def _check(self, content: bytes, name: str) -> None:
        with opened(content, name):
            pass


def inline_images(messages: Messages, attachments: bytes | None, settings: ImageSettings) -> Messages:
    """The messages with each image part as an OpenAI `image_url` that holds a data URL. Blocks. Raises RowError."""

    def inline(part: Any) -> Any:
        if not _is_ours(part):
            return part
        url = to_data_url(*read_again(part["digest"], attachments, settings, IMAGE))
        return {"type": "image_url", "image_url": {"url": url}}

    return [
        message | {"content": [inline(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def load_image(part: dict[str, Any], attachments: bytes | None, settings: ImageSettings) -> "Image":
    """The upright RGB pixels of a message's image part: one of ours, or a data URL. Blocks. Raises RowError."""
    if _is_ours(part):
        content, name = read_again(part["digest"], attachments, settings, IMAGE)
    else:
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        if not (isinstance(url, str) and is_data_url(url)):
            raise RowError("forbidden image", "a message can hold an image only as a data URL. Use image_column.")
        content, name = from_data_url(url, IMAGE), "the data URL"
    with opened(content, name) as image:
        return upright_rgb(image)


def _is_ours(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image" and isinstance(part.get("digest"), str)
