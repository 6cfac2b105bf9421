"""Matches the name that a job gives a column to the name that a file gives it."""

from collections.abc import Sequence
from unicodedata import normalize


def match_column(name: str, names: Sequence[str]) -> str | None:
    """The exact name, else the only one that matches but for case and stray spaces."""
    if name in names:
        return name
    wanted = loose(name)
    near = [candidate for candidate in names if loose(candidate) == wanted]
    return near[0] if len(near) == 1 else None


def loose(name: str) -> str:
    """The name without what people do not see or mean: case, invisible characters and extra spaces."""
    return " ".join(normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").split()).casefold()
