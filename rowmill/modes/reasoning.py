"""Reasoning that a model writes into its text, between `<think>` tags."""

import re

_OPENING, _CLOSING = "<think>", "</think>"
_JSON_BEGINS = re.compile(r'^\s*(```[\w-]*\s*)?[{\["]')


def split_reasoning(text: str, *, expects_json: bool) -> tuple[str | None, str | None]:
    """The reasoning, if there is any, and the answer, which is None if the reasoning has no end."""
    before, closed, answer = text.partition(_CLOSING)
    opened = before.lstrip().startswith(_OPENING)
    # Some chat templates write the opening tag themselves. Inside of JSON, a closing tag is only text.
    if not opened and (not closed or (expects_json and _JSON_BEGINS.search(before.rpartition("\n")[2]))):
        return None, text
    return before.strip().removeprefix(_OPENING).lstrip() or None, answer.lstrip() if closed else None
