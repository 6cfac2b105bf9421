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
    return " ".join(normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").split()).casefold()
