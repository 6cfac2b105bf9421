"""The ways in which a model may write a label, and when the start of an answer tells which label it is."""

from collections.abc import Sequence

from rowmill.errors import RowError
from rowmill.types import Choice

# So many answers start with these that they say nothing of a label that does, such as `theft` or `in stock`.
_OPENINGS = frozenset(("", "a", "an", "as", "i", "in", "it", "the", "this", "to"))


def spellings(labels: Sequence[str]) -> list[list[str]]:
    """For each label: itself, then in lower case and with a capital, unless that could be another label."""
    bare = [label.strip() for label in labels]
    folded = [label.lower() for label in bare]
    return [
        list(dict.fromkeys([label, lower, label[0].upper() + label[1:], label.capitalize()]))
        if folded.count(lower) == 1
        else [label]
        for label, lower in zip(bare, folded, strict=True)
    ]


def is_telling(start: str) -> bool:
    """Whether an answer that starts so, as only one label does, may be taken for that label."""
    return start.strip().lower() not in _OPENINGS


def choice_of(labels: Sequence[str], masses: Sequence[float]) -> Choice:
    """`masses` are the labels' probabilities among all that the model might write. Raises RowError."""
    mass = sum(masses)
    if not mass > 0:
        raise RowError("model error", "it gives no label any probability. Set engine_options.dtype to float32.")
    best = max(range(len(labels)), key=masses.__getitem__)
    return Choice(labels[best], [one / mass for one in masses], mass)
