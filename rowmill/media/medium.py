"""What differs between images and audio while they are still files."""

from typing import NamedTuple

from rowmill._util import secrets
from rowmill.errors import RowError


class Medium(NamedTuple):
    name: str
    max_bytes: int
    too_large_remedy: str
    readers: int
    """How many files are read at once while a run is planned. Each is in memory whole."""

    def error(self, state: str, detail: str) -> RowError:
        """`state` is missing, broken, forbidden or changed."""
        return RowError(f"{state} {self.name}", detail)

    def within_limit(self, content: bytes, name: str) -> bytes:
        if len(content) > self.max_bytes:
            raise self.error("broken", f"{shown(name)} is over {self.max_bytes // 2**20} MB. {self.too_large_remedy}")
        return content


IMAGE = Medium("image", 64 * 2**20, "Scale it down.", readers=16)
AUDIO = Medium("audio", 1024 * 2**20, "Compress it, as to FLAC or Opus.", readers=4)


def shown(place: str) -> str:
    text = secrets.redact(place[:2000]).encode(errors="replace").decode()
    return text if len(text) <= 200 else f"{text[:200]}..."
