"""Where a dataset may send Rowmill for an image or a recording, by `image_access`, and reading one from there."""

import os
import posixpath
import re
import stat
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from rowmill._util import secrets
from rowmill._util.files import Location
from rowmill.errors import StorageError
from rowmill.job.images import ImageAccess
from rowmill.media.medium import Medium, shown

WEB_TIMEOUT = 30
WEB_PAUSES: tuple[float, ...] = (0.5, 2)
_SLOWEST_BYTES_A_SECOND = 2**18
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_ALIASES = {"s3a": "s3", "gcs": "gs"}


class Sources:
    """The input's folder, and whatever the job's `image_access` adds."""

    def __init__(self, access: ImageAccess, input_folder: str, medium: Medium) -> None:
        self.medium = medium
        self._access = access
        self._base = input_folder
        # An input on the web does not open the web to its rows.
        own = [] if is_web(input_folder) else [input_folder]
        self._folders = [_normal(os.path.expanduser(folder)) for folder in (*own, *access.folders)]

    def locate(self, reference: str) -> str:
        """The absolute path or URL that a cell means. Touches no remote system. Raises RowError if it is forbidden."""
        if "\0" in reference:
            raise self.medium.error("missing", f"{shown(reference)!r} is not a path.")
        relative = not _SCHEME.match(reference) and not os.path.isabs(reference)
        place = f"{self._base.rstrip('/')}/{reference}" if relative else reference
        if is_web(place):
            if self._access.web or self._is_inside(place):
                return place
            raise self.medium.error(
                "forbidden", f"{shown(place)} is on the web. To fetch it, set image_access.web to true."
            )
        if not self._is_inside(place):
            raise self.medium.error(
                "forbidden",
                f"{shown(reference)} is outside the input's folder. "
                "To read it, add its folder to image_access.folders.",
            )
        return _normal(place)

    def fetch(self, url: str) -> bytes:
        """The content of a web address that `locate` allowed. Each redirect must be allowed too."""
        opener = urllib.request.build_opener(_CheckedRedirects(self))
        request = quote(url, safe="%/:?#[]@!$&'()*+,;=")
        for pause in (*WEB_PAUSES, None):
            try:
                with opener.open(request, timeout=WEB_TIMEOUT) as reply:
                    return _read_reply(reply, url, self.medium)
            except urllib.error.HTTPError as error:
                error.close()
                cause, passing = f"HTTP {error.code}", error.code == 429 or error.code >= 500
            except (OSError, HTTPException, ValueError) as error:
                cause, passing = str(getattr(error, "reason", error)), not isinstance(error, ValueError)
            if pause is None or not passing:
                break
            time.sleep(pause)
        raise self.medium.error("missing", f"{shown(url)}: {secrets.redact(cause)}")

    def _is_inside(self, place: str) -> bool:
        # fsspec reads `a::b` as one file system on top of another.
        if "::" in place and _SCHEME.match(place) and not is_web(place):
            return False
        try:
            normal = _normal(place)
        except ValueError:
            return False
        return any(normal.startswith(folder.rstrip("/") + "/") for folder in self._folders)


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if not is_web(newurl):
            raise self._sources.medium.error(
                "forbidden", f"{shown(req.full_url)} redirects to {shown(newurl)}, off the web."
            )
        return super().redirect_request(req, fp, code, msg, headers, self._sources.locate(newurl))


def is_web(place: str) -> bool:
    return place[:8].lower().startswith(("http://", "https://"))


def read_file(place: str, storage_options: dict[str, Any], medium: Medium) -> bytes:
    """Raises RowError when this file cannot be read, and StorageError when its file system is down."""
    try:
        if not _SCHEME.match(place):
            # Opening a pipe or a device could block for ever.
            if not stat.S_ISREG(os.stat(place).st_mode):
                raise medium.error("missing", f"{shown(place)} is not a file.")
            with open(place, "rb") as file:
                return medium.within_limit(file.read(medium.max_bytes + 1), place)
        return medium.within_limit(Location.of(place, storage_options).read(), place)
    except FileNotFoundError:
        raise medium.error("missing", f"{shown(place)} does not exist.") from None
    except OSError as error:
        raise medium.error("missing", f"{shown(place)}: {error.strerror or error}.") from None
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError | IsADirectoryError):
            raise medium.error("missing", f"{shown(place)}: {secrets.redact(str(error.__cause__))}") from None
        raise


def _read_reply(reply: Any, url: str, medium: Medium) -> bytes:
    deadline = time.monotonic() + 4 * WEB_TIMEOUT
    content = bytearray()
    while len(content) <= medium.max_bytes and (piece := reply.read1(2**20)):
        content += piece
        if time.monotonic() > deadline + len(content) / _SLOWEST_BYTES_A_SECOND:
            raise TimeoutError("timed out")
    # `read1` takes a dropped connection for the end, and half of an Ogg or MP3 file still plays.
    if reply.length and len(content) <= medium.max_bytes:
        raise ConnectionError(f"the reply ended after {len(content):,} of its {len(content) + reply.length:,} bytes")
    return medium.within_limit(bytes(content), url)


def _normal(place: str) -> str:
    """One spelling for each place, free of `..` and of links, so that a prefix means a folder."""
    match = _SCHEME.match(place)
    if not match:
        return os.path.realpath(place)
    scheme, rest = match[1].lower(), place[match.end() :]
    if scheme in ("file", "local"):
        return os.path.realpath(rest)
    if is_web(place):
        parts = urlsplit(place)
        path = unquote(parts.path).replace("\\", "/")
        return f"{scheme}://{parts.netloc.lower()}{posixpath.normpath('/' + path.lstrip('/'))}"
    return f"{_ALIASES.get(scheme, scheme)}://{posixpath.normpath('/' + rest.lstrip('/'))[1:]}"
