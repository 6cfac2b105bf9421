"""The labels as a tree of token ids, and the walk through it that gives each its probability.

One pass through the model gives the probabilities of a node's children. A child that only one label goes through ends
the walk there, so labels that differ in their first token take one pass.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rowmill.engines.choices.spellings import choice_of, is_telling, spellings
from rowmill.errors import BadJob
from rowmill.types import Choice

Tokens = tuple[int, ...]

NEGLIGIBLE = 1e-3
"""Branches that together hold less than this share of what the labels have so far are not worth more passes."""
_NEW_LINE = "\n"


@dataclass(eq=False)
class Node:
    path: Tokens = ()
    children: dict[int, "Node"] = field(default_factory=dict)
    labels: set[int] = field(default_factory=set)
    """Those that go through it."""
    ending: int | None = None
    """The label that ends here."""


def texts_to_tokenize(labels: Sequence[str]) -> list[str]:
    """What `LabelTree` needs the tokens of, without special tokens."""
    words = [spelling for some in spellings(labels) for spelling in some]
    return [_NEW_LINE, *(before + word for word in words for before in ("", " ", _NEW_LINE))]


class LabelTree:
    def __init__(self, labels: Sequence[str], tokens: Mapping[str, Sequence[int]], unknown: int | None = None) -> None:
        """`unknown` is the token for text that the vocabulary lacks. Raises BadJob."""
        self.labels = labels
        self.root = Node()
        owners: dict[Tokens, int] = {}
        for label, some in enumerate(spellings(labels)):
            for number, spelling in enumerate(some):
                for path in _paths(spelling, tokens):
                    if path and unknown not in path and owners.setdefault(path, label) == label:
                        self._add(path, label)
                    elif number == 0:
                        cause = f"cannot tell {labels[owners[path]]} from" if path in owners else "has no tokens for"
                        raise BadJob(f"choices: the model's tokenizer {cause} {labels[label]}. Use other words.")

    def _add(self, path: Tokens, label: int) -> None:
        node = self.root
        for length, token in enumerate(path, 1):
            node = node.children.setdefault(token, Node(path[:length]))
            node.labels.add(label)
        node.ending = label

    def lone_starts(self) -> list[Node]:
        """The nodes that could end a walk before their label ends. `cut` needs their texts."""
        return [node for node in self._nodes() if node.children and len(node.labels) == 1]

    def cut(self, texts: Mapping[Node, str]) -> None:
        """Ends each branch where its label is known."""
        for node, text in texts.items():
            if node.ending is not None or is_telling(text):
                node.children, [node.ending] = {}, node.labels

    def depth(self) -> int:
        return max(len(node.path) for node in self._nodes())

    def _nodes(self) -> list[Node]:
        nodes = [self.root]
        for node in nodes:
            nodes += node.children.values()
        return nodes


class Walk:
    """One row's. Ask the model about each of `next_nodes`, tell `record`, and go on until there are none."""

    def __init__(self, tree: LabelTree) -> None:
        self._labels = tree.labels
        self._masses = [0.0] * len(tree.labels)
        self._open = {tree.root: 1.0}

    def next_nodes(self) -> list[Node]:
        """A negligible branch is left, and its labels share it evenly."""
        allowance = NEGLIGIBLE * sum(self._masses)
        for node, mass in sorted(self._open.items(), key=lambda item: item[1]):
            if mass > allowance:
                break
            allowance -= mass
            del self._open[node]
            for label in node.labels:
                self._masses[label] += mass / len(node.labels)
        return list(self._open)

    def record(self, node: Node, logprobs: Sequence[float]) -> None:
        """Takes the log probability of each of the node's children, in order, after the prompt and the node's path."""
        reached, chances = self._open.pop(node), [math.exp(logprob) for logprob in logprobs]
        for child, chance in zip(node.children.values(), chances, strict=True):
            if child.children:
                self._open[child] = reached * chance
            else:
                assert child.ending is not None
                self._masses[child.ending] += reached * chance
        if node.ending is not None:  # As `1` beside `10`: it has all that does not go on to the longer label.
            self._masses[node.ending] += reached * max(0.0, 1 - sum(chances))

    def choice(self) -> Choice:
        """Raises RowError."""
        return choice_of(self._labels, self._masses)


def _paths(spelling: str, tokens: Mapping[str, Sequence[int]]) -> list[Tokens]:
    """With a leading space and without. Some tokenizers put a space before any text, but not after a line break."""
    paths = [tuple(tokens[spelling]), tuple(tokens[f" {spelling}"])]
    line_break, after = tuple(tokens[_NEW_LINE]), tuple(tokens[_NEW_LINE + spelling])
    if after[: len(line_break)] == line_break and len(after) > len(line_break):
        paths.append(after[len(line_break) :])
    return list(dict.fromkeys(paths))
