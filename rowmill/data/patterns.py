"""Whether a path matches a glob, which is a list of path segments.

fnmatch matches each name. The whole-path globs of fsspec and wcmatch do not fit: they take in `_SUCCESS`, `_tmp/` and
`~$a.xlsx` under a wildcard, miss `a.CSV` for `*.csv`, and cannot take a folder named `b[1]` literally.
"""

from fnmatch import fnmatchcase
from functools import partial

from rowmill.data.file_names import stem

_OUR_OWN = (".manifest.json", ".report.html")
_OURS_IN_A_FOLDER = ("_manifest.json", "_report.html", "_payloads")


def matches(parts: list[str], pattern: list[str], *, partly: bool = False, underscores: bool = False) -> bool:
    """Whether a path matches. With `partly`, whether something under it could. `underscores` hide no name."""
    if not parts:
        return partly or pattern in ([], ["**"])
    if not pattern:
        return False
    rest_matches = partial(matches, partly=partly, underscores=underscores)
    name, wanted = parts[0], pattern[0]
    is_hidden = _is_hidden(name, underscores)
    if wanted == "**":
        return rest_matches(parts, pattern[1:]) or (not is_hidden and rest_matches(parts[1:], pattern))
    # As in a shell, a pattern reaches a hidden name only by spelling out its first character.
    if name.endswith(_OUR_OWN) or (is_hidden and name[0] != wanted[0]):
        return False
    return _fits(name, wanted) and rest_matches(parts[1:], pattern[1:])


def _is_hidden(name: str, underscores: bool) -> bool:
    if name.startswith((".", "~$")) or name.endswith(_OUR_OWN) or name in _OURS_IN_A_FOLDER:
        return True
    # Spark names a partition of a column _x as _x=1.
    return name.startswith("_") and "=" not in name and not underscores


def _fits(name: str, wanted: str) -> bool:
    """Extensions match in any case."""
    lowered = stem(name) + name[len(stem(name)) :].lower()
    return name == wanted or fnmatchcase(name, wanted) or fnmatchcase(lowered, wanted)


def is_named_by(pattern: list[str], name: str) -> bool:
    """Whether a glob such as `*.dat` spells out how the name ends. Such a file is meant, whatever its extension."""
    if len(pattern) < 2:
        return False
    last = pattern[-2]
    return not last.endswith("*") and _fits(name, last)
