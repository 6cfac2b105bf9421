"""A file's content, written into its cell."""

import base64
import binascii
from urllib.parse import unquote_to_bytes

from rowmill.media.medium import Medium


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def from_data_url(url: str, medium: Medium) -> bytes:
    header, _, data = url.partition(",")
    try:
        content = unquote_to_bytes(data)
        if header.lower().endswith(";base64"):
            return base64.b64decode(content + b"==", altchars=b"-_")
    except (binascii.Error, UnicodeError) as error:
        raise medium.error("broken", f"the data URL cannot be decoded: {error}") from None
    return content
