"""Which files a job's input names, and in what order."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from rowmill._util.files import Location
from rowmill.data import layouts
from rowmill.data.file_kinds import DOCUMENTS, ROW_FOR_EACH_FILE, formats_among, suggestion
from rowmill.data.file_names import extension, file_name, is_web, stem
from rowmill.data.patterns import is_named_by, matches
from rowmill.data.readers import EXTENSIONS
from rowmill.errors import InputRefused, did_you_mean
from rowmill.job.settings import InputSettings

log = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?]|\[.+\]")


@dataclass(frozen=True)
class InputFiles:
    files: list[Location]
    """In natural order, so that part-2 comes before part-10."""
    root: Location
    format: str | None
    """The job's, or `images` or `audio` where the files say so."""
    extensions: set[str]
    """Of all that matched, read or not."""
    is_a_split: bool = False


def names_one_file(settings: InputSettings) -> bool:
    return _resolve(settings)[1] is None


def files_folder(settings: InputSettings) -> Location:
    """The folder of the input file, the input folder itself, or the fixed part of the glob."""
    root, pattern = _resolve(settings)
    return root.parent if pattern is None else root


def would_match(settings: InputSettings, target: Location) -> bool:
    """Whether the input would take in this file, which need not exist yet."""
    root, pattern = _resolve(settings)
    if type(root.fs) is not type(target.fs):
        return False
    base, path = _real(root), _real(target)
    if pattern is None:
        return base == path
    if not path.startswith(base.rstrip("/") + "/"):
        return False
    own = ROW_FOR_EACH_FILE.get(settings.options.format or "")
    if own and extension(target.name) not in own and not is_named_by(pattern, target.name):
        return False
    return matches(path[len(base) :].lstrip("/").split("/"), pattern)


def table_folder(settings: InputSettings) -> Location | None:
    """The input, if it is a Delta table."""
    root, pattern = _resolve(settings)
    if pattern == ["**"] and layouts.layout_of(root) == layouts.DELTA:
        return root
    if settings.options.format == "delta":
        raise InputRefused(f"{root}: there is no Delta table here, since there is no _delta_log. Check the path.")
    return None


def input_files(settings: InputSettings) -> InputFiles:
    """Raises InputRefused when there are none, or when they are parts of a table."""
    root, pattern = _resolve(settings)
    format: str | None = settings.options.format
    if pattern is None:
        return InputFiles([root], root.parent, format or _media_format([root]), {extension(file_name(root))})
    if table := layouts.table_above(root):
        raise layouts.not_loose_files(*table)
    walk = _Walk(pattern, settings)
    seen = list(walk.files(root, (), {_real(root)}))
    # A camera names its files so, as in _DSC0001.JPG, and Hugo its pages.
    everything = [file for file, parts in seen if matches(list(parts), pattern, underscores=True)]
    data = [file for file, parts in seen if matches(list(parts), pattern)]
    named = {file for file in everything if is_named_by(pattern, file.name)}
    if format is None:
        files = [*named.intersection(data), *_data_files([file for file in data if file not in named])]
        format = _media_format(files or everything, only=bool(files))
        if format:  # Folders that start with _ were not searched.
            return input_files(replace(settings, options=settings.options.model_copy(update={"format": format})))
    if format in ROW_FOR_EACH_FILE:
        files = _kept(everything, lambda file: file in named or extension(file.name) in ROW_FOR_EACH_FILE[format])
    elif format:
        files = data
    extensions = {extension(file.name) for file in everything}
    if not files and not (settings.allow_empty and not data and _kind(root) == "directory"):
        shown = "/".join([str(root), *pattern]).removesuffix("/**")
        remedy = suggestion(extensions) or " Check the path, or set input_options.format."
        raise InputRefused(f"{shown}: there are no files to read.{remedy}")
    return InputFiles(sorted(files, key=_natural), root, format, extensions, walk.chose_a_split)


def missing(file: Location) -> InputRefused:
    near = "" if is_web(file) else did_you_mean(file.name, file.parent.list())
    return InputRefused(f"{file}: there is no such file or folder.{near or ' Check the path of input.'}")


def _resolve(settings: InputSettings) -> tuple[Location, list[str] | None]:
    """A file and None, or a folder and a pattern under it. What exists is taken literally, brackets and all.

    A pattern is a list of path segments. It always ends with `**`, so that a folder that matches is read whole.
    """
    root = Location.of(settings.path, settings.storage_options)
    if is_web(root):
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


class _Walk:
    """Goes through the folders that could match. In one that is a table, it takes only the table's own files."""

    def __init__(self, pattern: list[str], settings: InputSettings) -> None:
        self._pattern, self._split = pattern, settings.options.split
        self._underscores = settings.options.format in ROW_FOR_EACH_FILE
        self.chose_a_split = False

    def files(
        self, folder: Location, parts: tuple[str, ...], above: set[str]
    ) -> Iterator[tuple[Location, tuple[str, ...]]]:
        """Each file and its path segments. `above` keeps links from forming a loop."""
        entries = folder.list()
        for name in self._own_names(folder, entries, len(parts)):
            entry, path = folder / name, (*parts, name)
            if (_local_kind(entry) if entry.is_local else entries[name]["type"]) != "directory":
                yield entry, path
            elif self._may_match(path) and _real(entry) not in above:
                yield from self.files(entry, path, above | {_real(entry)})

    def _may_match(self, path: tuple[str, ...]) -> bool:
        return matches(list(path), self._pattern, partly=True, underscores=self._underscores)

    def _own_names(self, folder: Location, names: Collection[str], depth: int) -> Collection[str]:
        layout = layouts.layout_of(folder, names)
        is_chosen_by_glob = depth < len(self._pattern) - 1 and "**" not in self._pattern[: depth + 1]
        if layout == layouts.DATASET:
            return layouts.dataset_files(folder, names)
        if layout == layouts.DATASET_DICT and (self._split or not is_chosen_by_glob):
            self.chose_a_split = True
            return layouts.split_folder(folder, names, self._split)
        if layout is None or (is_chosen_by_glob and layout in (layouts.DATASET_DICT, layouts.DATASET_CACHE)):
            return names
        raise layouts.not_loose_files(folder, layout)


def _data_files(files: list[Location]) -> list[Location]:
    """Leaves out what lies beside data in a folder: notes, pictures and the like."""
    wanted = ({extension(file.name) for file in files} & set(EXTENSIONS)) - {".txt"} or {".txt", ""}
    return _kept(files, lambda file: extension(file.name) in wanted)


def _kept(files: list[Location], is_wanted: Callable[[Location], bool]) -> list[Location]:
    kept = list(filter(is_wanted, files))
    if kept and (others := sorted({file.name for file in files} - {file.name for file in kept})):
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        log.warning("Not read as data: %s%s. A glob as input chooses the files.", ", ".join(others[:3]), more)
    return kept


def _media_format(files: list[Location], *, only: bool = True) -> str | None:
    """`images` or `audio`, if these files are. Without `only`, others may lie among them, but no documents."""
    extensions = {extension(file_name(file)) for file in files}
    found = [format for format in formats_among(extensions) if format != DOCUMENTS]
    if len(found) != 1 or (only and not extensions <= set(ROW_FOR_EACH_FILE[found[0]])):
        return None
    documents = [file for file in files if extension(file_name(file)) in ROW_FOR_EACH_FILE[DOCUMENTS]]
    return None if any(stem(file.name).lower() != "readme" for file in documents) else found[0]


def _natural(file: Location) -> tuple[list[list[str | int]], str]:
    pieces = [re.split(r"([0-9]+)", part) for part in file.path.split("/")]
    return [[int(piece) if index % 2 else piece for index, piece in enumerate(part)] for part in pieces], file.path


def _real(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.path
