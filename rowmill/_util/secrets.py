"""Finds secrets by name, and keeps them out of everything that Rowmill writes."""

import os
import re
from typing import Any
from urllib.parse import unquote

from rowmill.errors import BadJob

HIDDEN = "***"
_SECRET_NAME = r"(?:[\w-]*[_-])?(?:key|apikey|secret|token|password|sig|signature|credentials?|authorization)"
_USERINFO = re.compile(r"(?<=://)([^/?#\s]+)@")
_QUERY = re.compile(rf"([?&]{_SECRET_NAME}=)([^&\s'\"]+)", re.IGNORECASE)
_OPTION = re.compile(rf"{_SECRET_NAME}|aws_access_key_id|connection_string", re.IGNORECASE)
_NOT_SECRET = ("anon", "google_default", "cloud", "cache")
_REFERENCES = ("env:", "block:")

# Servers and libraries echo credentials in their errors, so every value that was handed out is remembered.
_seen: set[str] = set()
blocks: dict[str, str] = {}
"""Values of Prefect Secret blocks by name. The flow fills it, since this layer is free of Prefect."""


def reveal(value: Any) -> Any:
    """Replaces `env:NAME` and `block:NAME`, at any depth, with the secret that they name."""
    if isinstance(value, dict):
        return {name: reveal(inner) for name, inner in value.items()}
    if not (isinstance(value, str) and value.startswith(_REFERENCES)):
        return value
    source, _, name = value.partition(":")
    secret = (os.environ if source == "env" else blocks).get(name, "").strip()
    if not secret:
        what = "environment variable" if source == "env" else "Prefect Secret block"
        raise BadJob(f"The job names the {what} {name}, which is not set. Set it, or take it out of the job.")
    remember(secret)
    return secret


def block_names(value: Any) -> set[str]:
    """The blocks that `reveal` would need for this value."""
    if isinstance(value, dict):
        return {name for inner in value.values() for name in block_names(inner)}
    return {value.removeprefix("block:")} if isinstance(value, str) and value.startswith("block:") else set()


def remember(secret: str) -> None:
    # Hiding a very short value would garble every message that happens to contain it.
    if len(secret) >= 6:
        _seen.add(secret)


def redact(text: str) -> str:
    """The text without URL credentials or any secret that this process has used."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _QUERY.sub(rf"\1{HIDDEN}", _USERINFO.sub(f"{HIDDEN}@", text))


def server_names(urls: list[str]) -> list[str]:
    """The URLs as they stand in a key: the same whatever their order and their credentials."""
    bare = (_QUERY.sub(r"\1", _USERINFO.sub("", url)) for url in urls)
    return sorted({url.rstrip("/") for url in bare})


def redact_settings(value: Any, name: str = "") -> Any:
    """Settings with their URL credentials and secret options hidden, here and in later messages."""
    if isinstance(value, dict):
        return {key: redact_settings(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact_settings(inner, name) for inner in value]
    if not isinstance(value, str):
        return value
    if _OPTION.fullmatch(name) and not value.startswith(_REFERENCES) and value not in _NOT_SECRET:
        remember(value)
        return HIDDEN
    for userinfo in _USERINFO.findall(value):
        remember(unquote(userinfo.rpartition(":")[2]))
    for _, secret in _QUERY.findall(value):
        remember(unquote(secret))
    return redact(value)
