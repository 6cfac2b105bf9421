"""The labels' probabilities from a server that lists only the likeliest tokens, as text, along the answer it wrote."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, takewhile

from rowmill.engines.choices.spellings import is_telling, spellings
from rowmill.types import TokenLogprob

Group = frozenset[int]
"""The labels that an answer may still become."""


class TopTokens:
    def __init__(self, labels: Sequence[str]) -> None:
        self._spellings = [(spelling, label) for label, some in enumerate(spellings(labels)) for spelling in some]
        pairs = pairwise(sorted(self._spellings))
        shared = max(_shared_bytes(one, other) for (one, a), (other, b) in pairs if a != b)
        self.tokens_needed = shared + 2
        """Enough for a leading space, what labels share, and the token that tells them apart."""

    def label_of(self, text: str) -> int | None:
        return next((label for spelling, label in self._spellings if spelling == text.strip()), None)

    def masses(self, tokens: Sequence[TokenLogprob], start: int = 0) -> dict[Group, float]:
        """`start` is where the label begins in the tokens' text. A group of several is one that the model did not take.

        Only the written answer can be followed: of any other token, the server does not say what would come after it.
        """
        found: dict[Group, float] = defaultdict(float)
        written, reached = "".join(token.token for token in tokens), 1.0
        for token, end in zip(tokens, accumulate(len(token.token) for token in tokens), strict=True):
            if end <= start:
                continue
            before, chances = written[: end - len(token.token)], dict(_chances(token))
            ended, going_on, followed = self.label_of(before[start:]), 0.0, 0.0
            for text, chance in chances.items():
                whole = before + text
                group = self._group(whole[start:]) if text and whole.startswith(written[:start]) else frozenset()
                if not group or (ended is not None and group == {ended}):
                    continue
                going_on += chance
                if text == token.token and not self._is_settled(whole[start:], group):
                    followed = chance
                elif self._is_settled(whole[start:], group) or self._is_shared_start(whole[start:], group):
                    rivals = [(before + other)[start:] for other in chances]
                    found[self._without_longer_labels(whole[start:], group, rivals)] += reached * chance
            if ended is not None:  # As `1` beside `10`: it has all that does not go on to the longer label.
                found[frozenset([ended])] += reached * max(0.0, 1 - going_on)
            reached *= followed
            if not reached:
                return found
        if (ended := self.label_of(written[start:])) is not None:
            found[frozenset([ended])] += reached
        elif group := self._group(written[start:]):
            found[group] += reached
        return found

    def _group(self, text: str) -> Group:
        text = text.lstrip(" ")
        if begun := frozenset(label for spelling, label in self._spellings if spelling.startswith(text)):
            return begun
        # A token may hold the label's end and what follows it, as in `yes,`.
        whole = [one for one in self._spellings if text.startswith(one[0]) and not text[len(one[0])].isalnum()]
        return frozenset([max(whole, key=lambda one: len(one[0]))[1]] if whole else [])

    def _is_settled(self, text: str, group: Group) -> bool:
        return len(group) == 1 and (is_telling(text) or self.label_of(text) is not None)

    def _is_shared_start(self, text: str, group: Group) -> bool:
        """`The` is one of `The Hague` and `The Gambia`, but `I` is none of `Important` and `Irrelevant`."""
        word = f"{text.strip()} "
        is_a_word = any(f"{spelling} ".startswith(word) for spelling, _ in self._spellings)
        return len(group) > 1 and (is_telling(text) or is_a_word)

    def _without_longer_labels(self, text: str, group: Group, rivals: list[str]) -> Group:
        """Where `not` is a token, the model does not write `not sure` as `no` and `t`. So `no` is its own label."""
        label, begun = self.label_of(text), text.strip().lower()
        if label is None:
            return group
        longer = [
            rival for rival in rivals if rival.strip().lower().startswith(begun) and len(rival.strip()) > len(begun)
        ]
        return group.difference(*map(self._group, longer)) | {label}


def _shared_bytes(one: str, other: str) -> int:
    return sum(takewhile(bool, map(operator.eq, one.encode(), other.encode())))


def _chances(token: TokenLogprob) -> Iterator[tuple[str, float]]:
    for text, logprob in ((token.token, token.logprob), *token.top):
        if logprob is not None:
            yield text, math.exp(min(0.0, logprob))
