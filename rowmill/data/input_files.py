"""Which files a job's input names, and in what order.

fnmatch matches each name. The whole-path globs of fsspec and wcmatch do not fit: they take in `_SUCCESS`, `_tmp/` and
`~$a.xlsx` under a wildcard, miss `a.CSV` for `*.csv`, and cannot take a folder named `b[1]` literally.
"""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from rowmill._util.files import Location
from rowmill.data.readers import EXTENSIONS
from rowmill.errors import InputRefused, did_you_mean
from rowmill.job.settings import InputSettings

log = logging.getLogger(__name__)

_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_OUR_OWN = (".manifest.json", ".report.html")
_HUGGING_FACE_NOTES = ("dataset_info.json", "state.json", "dataset_dict.json")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


def stem(name: str) -> str:
    """A file's name without its format and compression extensions."""
    return _split(name)[0]


def extension(name: str) -> str:
    """The format's extension, in lower case, or nothing."""
    return _split(name)[1].lower()


def file_name(file: Location) -> str:
    return posixpath.basename(urlsplit(file.path).path) if _is_web(file) else file.name


def is_single_file(settings: InputSettings) -> bool:
    return _resolve(settings)[1] is None


def input_folder(settings: InputSettings) -> Location:
    """The folder of the input file, the input folder itself, or the fixed part of the glob."""
    root, pattern = _resolve(settings)
    return root.parent if pattern is None else root


def would_read(settings: InputSettings, target: Location) -> bool:
    """Whether the input would take in this file, which need not exist yet."""
    root, pattern = _resolve(settings)
    if type(root.fs) is not type(target.fs):
        return False
    base, path = _real(root), _real(target)
    if pattern is None:
        return base == path
    if not path.startswith(base.rstrip("/") + "/"):
        return False
    return _matches(path[len(base) :].lstrip("/").split("/"), pattern)


def input_files(settings: InputSettings) -> list[Location]:
    """In natural order, so that part-2 comes before part-10. Raises InputRefused when there are none."""
    root, pattern = _resolve(settings)
    if pattern is None:
        return [root]
    files = [file for file, parts in _walk(root, (), pattern, {_real(root)}) if _matches(list(parts), pattern)]
    is_empty = not files
    if not settings.options.format:
        named = {file for file in files if _is_named_by(pattern, file.name)}
        files = [*named, *_data_files([file for file in files if file not in named])]
    if not files and not (settings.allow_empty and is_empty and _kind(root) == "directory"):
        shown = "/".join([str(root), *pattern]).removesuffix("/**")
        raise InputRefused(f"{shown}: there are no files to read. Check the path, or set input_options.format.")
    return sorted(files, key=_natural)


def missing(file: Location) -> InputRefused:
    near = "" if _is_web(file) else did_you_mean(file.name, file.parent.list())
    return InputRefused(f"{file}: there is no such file or folder.{near or ' Check the path of input.'}")


def _resolve(settings: InputSettings) -> tuple[Location, list[str] | None]:
    """A file and None, or a folder and a pattern under it. What exists is taken literally, brackets and all.

    A pattern is a list of path segments. It always ends with `**`, so that a folder that matches is read whole.
    """
    root = Location.of(settings.path, settings.storage_options)
    if _is_web(root):
        return root, None
    root = replace(root, path=root.path.rstrip("/") or "/")
    pattern: list[str] = []
    while (kind := _kind(root)) is None and _WILDCARD.search(root.path):
        pattern.insert(0, root.name)
        root = root.parent
    if pattern:
        return root, pattern if pattern[-1] == "**" else [*pattern, "**"]
    if kind == "directory" or (kind is None and settings.path.endswith("/")):
        return root, ["**"]
    # On an object store, a path may be the start of its files' names.
    if kind is None and not root.is_local and not extension(root.name):
        return root.parent, [root.name + "*", "**"]
    return root, None


def _kind(location: Location) -> str | None:
    try:
        return _local_kind(location) if location.is_local else str(location.info()["type"])
    except FileNotFoundError:
        return None


def _local_kind(location: Location) -> str | None:
    return "directory" if os.path.isdir(location.path) else "file" if os.path.exists(location.path) else None


def _walk(
    folder: Location, parts: tuple[str, ...], pattern: list[str], above: set[str]
) -> Iterator[tuple[Location, tuple[str, ...]]]:
    """Each file and its path segments, in the folders that could match. `above` keeps links from forming a loop."""
    for name, details in folder.list().items():
        entry, path = folder / name, (*parts, name)
        if (_local_kind(entry) if entry.is_local else details["type"]) != "directory":
            yield entry, path
        elif _matches(list(path), pattern, partly=True) and _real(entry) not in above:
            yield from _walk(entry, path, pattern, above | {_real(entry)})


def _matches(parts: list[str], pattern: list[str], *, partly: bool = False) -> bool:
    """Whether a path matches. With `partly`, whether something under it could."""
    if not parts:
        return partly or pattern in ([], ["**"])
    if not pattern:
        return False
    name, wanted = parts[0], pattern[0]
    if wanted == "**":
        if _matches(parts, pattern[1:], partly=partly):
            return True
        return not _is_hidden(name) and _matches(parts[1:], pattern, partly=partly)
    # As in a shell, a pattern reaches a hidden name only by spelling out its first character.
    if name.endswith(_OUR_OWN) or (_is_hidden(name) and name[0] != wanted[0]):
        return False
    return _fits(name, wanted) and _matches(parts[1:], pattern[1:], partly=partly)


def _is_hidden(name: str) -> bool:
    # Spark names a partition of a column _x as _x=1.
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name) or name.endswith(_OUR_OWN)


def _fits(name: str, wanted: str) -> bool:
    """Extensions match in any case."""
    lowered = stem(name) + name[len(stem(name)) :].lower()
    return name == wanted or fnmatchcase(name, wanted) or fnmatchcase(lowered, wanted)


def _is_named_by(pattern: list[str], name: str) -> bool:
    """Whether a glob such as `*.dat` spells out how the name ends. Such a file is meant, whatever its extension."""
    if len(pattern) < 2:
        return False
    last = pattern[-2]
    return not last.endswith("*") and _fits(name, last)


def _data_files(files: list[Location]) -> list[Location]:
    """Leaves out what lies beside data in a folder: notes, pictures and the like."""
    kinds = {extension(file.name) for file in files}
    wanted = (kinds & set(EXTENSIONS)) - {".txt"}
    if not wanted:
        wanted = {".txt", ""}
    notes = _HUGGING_FACE_NOTES if ".arrow" in kinds else ()
    kept = [file for file in files if extension(file.name) in wanted and file.name not in notes]
    if kept and (others := sorted({file.name for file in files} - {file.name for file in kept} - set(notes))):
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        log.warning("Not read as data: %s%s. A glob as input chooses the files.", ", ".join(others[:3]), more)
    return kept


def _split(name: str) -> tuple[str, str]:
    """The stem and the format's extension."""
    base, last = posixpath.splitext(name)
    return posixpath.splitext(base) if last.lower() in _COMPRESSIONS else (base, last)


def _natural(file: Location) -> tuple[list[list[str | int]], str]:
    pieces = [re.split(r"([0-9]+)", part) for part in file.path.split("/")]
    return [[int(piece) if index % 2 else piece for index, piece in enumerate(part)] for part in pieces], file.path


def _real(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.path


def _is_web(location: Location) -> bool:
    return location.path.startswith(("http://", "https://"))
