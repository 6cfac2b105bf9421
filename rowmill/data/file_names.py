"""What a file's name says."""

import posixpath
from urllib.parse import urlsplit

from rowmill._util.files import Location

_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def stem(name: str) -> str:
    """A file's name without its format and compression extensions."""
    return _split(name)[0]


def extension(name: str) -> str:
    """The format's extension, in lower case, or nothing."""
    return _split(name)[1].lower()


def file_name(file: Location) -> str:
    return posixpath.basename(urlsplit(file.path).path) if is_web(file) else file.name


def _split(name: str) -> tuple[str, str]:
    """The stem and the format's extension."""
    base, last = posixpath.splitext(name)
    return posixpath.splitext(base) if last.lower() in _COMPRESSIONS else (base, last)


def is_web(location: Location) -> bool:
    return location.path.startswith(("http://", "https://"))
