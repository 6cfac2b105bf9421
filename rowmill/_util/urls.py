"""The addresses that are no ordinary file system's."""

import re

SQLITE = "sqlite:///"
"""As SQLAlchemy spells it: a path follows, so an absolute one makes four slashes."""
# SQLAlchemy names a driver after a plus sign.
POSTGRESQL = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://")
_HOST = r"(?:\[[\w:.%]+\]|[\w.%{}+-]*)(?::\d+)?"
_AFTER_THE_SCHEME = re.compile(rf"(?:[^@/?#\[\]\s]*@)?{_HOST}(?:,{_HOST})*(?:/[^?@#]*)?(?:\?\w+=.*)?")


def is_malformed_postgresql(url: str) -> bool:
    """Its password, if it has one, could then not be told from the rest, and so not be hidden."""
    return bool(POSTGRESQL.match(url)) and not _AFTER_THE_SCHEME.fullmatch(url.partition("://")[2])


def is_hub_repository(url: str) -> bool:
    """Or a path in one. The Hub's buckets are not repositories."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def cannot_hold_a_store(url: str) -> bool:
    return is_hub_repository(url) or bool(POSTGRESQL.match(url))
