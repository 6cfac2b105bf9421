"""`choices`: the labels of which each answer is one."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

MOST_CHOICES = 1000
_LONGEST_LABEL = 200


def as_labels(given: Any) -> list[str]:
    """Whole numbers and booleans, as YAML reads some labels, become their text. Raises ValueError."""
    if isinstance(given, str | bytes | dict | set | frozenset) or not isinstance(given, Iterable):
        raise ValueError("it takes a list, as in [positive, negative].")
    labels = [_label(value) for value in (given.tolist() if hasattr(given, "tolist") else given)]
    if len(labels) == 1:
        raise ValueError("one label leaves nothing to choose. Give two or more, as in [positive, negative].")
    if len(labels) > MOST_CHOICES:
        raise ValueError(f"there are {len(labels):,}, and the limit is {MOST_CHOICES:,}. Choose in two steps.")
    bare = [label.strip() for label in labels]
    if repeated := [label for label in bare if bare.count(label) > 1]:
        raise ValueError(f"{repeated[0]} is there twice. Keep one: a label counts with and without a leading space.")
    return labels


def _label(value: Any) -> str:
    if isinstance(value, Enum):
        return _label(value.value)
    if type(value) in (bool, int):
        return str(value).lower()
    if not isinstance(value, str):
        raise ValueError(f"{'null' if value is None else value} is not text. Put quotes around it.")
    if not value.strip() or not value.isprintable():
        raise ValueError(f"{value[:50]!r} is blank or has a control character. Write each label as one line of text.")
    if len(value) > _LONGEST_LABEL:
        raise ValueError(f"{value[:50]}... has over {_LONGEST_LABEL} characters. Describe it in the prompt instead.")
    return value
