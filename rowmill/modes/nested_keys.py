"""Finds the keys that a template reads and no row has.

One row without a key proves nothing, and a JSON column's type does not list its keys, so they are noted as rows render.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import isroutine
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa
from jinja2 import nodes

from rowmill.errors import did_you_mean

_DEFAULTS = ("default", "d")
_SELECTORS = ("selectattr", "rejectattr")
_KEY_COMES_FIRST = (*_SELECTORS, "groupby", "sum")


class KeyUse(NamedTuple):
    key: str
    is_optional: bool
    """Whether the template provides for rows without it, as with `if` or `default`."""
    is_conditional: bool
    """Whether only some rows may get to it."""
    path: tuple[str, ...] = ()
    """The column and each key below it, where the template spells those out."""


@dataclass
class KeyLog:
    """All by the template's spelling, such as `order.who.name`."""

    uses: dict[str, KeyUse] = field(default_factory=dict)
    found: set[str] = field(default_factory=set)
    _first_without: dict[str, Any] = field(default_factory=dict)

    def miss(self, spelling: str, parent: Any) -> None:
        if spelling in self.uses:
            self._first_without.setdefault(spelling, parent)

    def add(self, later: "KeyLog") -> None:
        self.found |= later.found
        for spelling, parent in later._first_without.items():
            self.miss(spelling, parent)

    def never_found(self) -> list[str]:
        return [spelling for spelling in self._first_without if spelling not in self.found]

    def describe(self, spelling: str) -> str:
        key, parent = self.uses[spelling].key, self._first_without[spelling]
        cause = f"the prompt uses {{{{ {spelling} }}}}, but no row has the key {key} there"
        if isinstance(parent, dict):
            keys = [str(name) for name in parent]
            hint = did_you_mean(key, keys) or " Correct the prompt."
            return f"{cause}. The first row's keys there are {', '.join(keys[:20])[:500] or 'none'}.{hint}"
        if isinstance(parent, str) and parent.lstrip().startswith(("{", "[")):
            return f"{cause}: it is JSON as text. Declare its column as json in input_schema."
        if isroutine(getattr(parent, key, None)):
            return f"{cause}. To call the method, write {key}()."
        kind = "text" if isinstance(parent, str) else f"of type {type(parent).__name__}"
        return f"{cause}: the value is {kind}. Correct the prompt."


def key_of(node: nodes.Node) -> str | None:
    """The `b` of `a.b` or `a["b"]`."""
    if isinstance(node, nodes.Getattr):
        return node.attr
    return constant_text(node.arg) if isinstance(node, nodes.Getitem) else None


def constant_text(node: nodes.Node) -> str | None:
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else None


def spelling_of(node: nodes.Node) -> str:
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.Getattr):
        return f"{spelling_of(node.node)}.{node.attr}"
    if isinstance(node, nodes.Getitem):
        return f"{spelling_of(node.node)}[{repr(node.arg.value) if isinstance(node.arg, nodes.Const) else '...'}]"
    return "(...)"


def key_uses(tree: nodes.Template) -> dict[str, KeyUse]:
    """By their spelling. A filter's `attribute` is spelt as the bare key."""
    tested = _tested_names(tree)
    branches = [*tree.find_all((nodes.If, nodes.CondExpr, nodes.Or, nodes.And, nodes.Macro))]
    branches += [loop for loop in tree.find_all(nodes.For) if loop.test or loop.else_]
    is_filtered = any(node.name in _SELECTORS for node in tree.find_all(nodes.Filter))
    conditional = {id(node) for branch in branches for node in branch.find_all(nodes.Expr)}
    variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"} | {"row", "loop"}
    uses = {}
    for node in tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Filter)):
        for key in _keys_read_by(node):
            spelling = key if isinstance(node, nodes.Filter) else spelling_of(node)
            is_conditional = is_filtered or id(node) in conditional
            uses[spelling] = KeyUse(key, key in tested, is_conditional, _path_of(node, variables))
    return uses


def _path_of(node: nodes.Node, variables: set[str]) -> tuple[str, ...]:
    if isinstance(node, nodes.Name):
        return () if node.name in variables else (node.name,)
    if isinstance(node, nodes.Getattr | nodes.Getitem) and (key := key_of(node)):
        above = _path_of(node.node, variables)
        return (*above, key) if above else ()
    return ()


def holds_path(value: Any, keys: Sequence[str]) -> bool:
    return not keys or (isinstance(value, dict) and keys[0] in value and holds_path(value[keys[0]], keys[1:]))


def why_type_lacks(kind: pa.DataType, path: Sequence[str]) -> str | None:
    """The end of a message, if no value of a column of this type can have these keys. `path` starts with the column."""
    for above, key in pairwise(path):
        if any(hasattr(plain, key) for plain in (str, list, dict)) and not _has_field(kind, key):
            return None  # It may be called.
        if pa.types.is_struct(kind) and not _has_field(kind, key):
            hint = did_you_mean(key, kind.names) or " Correct the prompt."
            return f"but the keys of {above} are {', '.join(kind.names[:20])[:500]}.{hint}"
        if kind == pa.string():
            return f"but {above} is text. For keys, give its step an output_schema, or declare it in input_schema."
        if pa.types.is_list(kind):
            return f"but {above} is a list. For the {key} of each item, write {above} | map(attribute='{key}')."
        if not pa.types.is_struct(kind):
            return None
        kind = kind.field(key).type
    return None


def why_no_type_has(kinds: Iterable[pa.DataType], key: str) -> str | None:
    """The same for a key at any depth, if it looks like a slip for one that is there."""
    keys: set[str] = set()
    waiting = list(kinds)
    while waiting:
        kind = waiting.pop()
        if pa.types.is_map(kind) or kind in (pa.null(), pa.json_()):
            return None
        keys.update(kind.names if pa.types.is_struct(kind) else ())
        waiting += [kind.field(index).type for index in range(kind.num_fields)]
    hint = "" if key in keys else did_you_mean(key, keys)
    return f"but no value has that key.{hint}" if hint else None


def _has_field(kind: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(kind) and name in kind.names


def holds_key(value: Any, key: str) -> bool:
    """At any depth."""
    if isinstance(value, dict):
        return key in value or any(holds_key(inner, key) for inner in value.values())
    return isinstance(value, list) and any(holds_key(inner, key) for inner in value)


def _keys_read_by(node: nodes.Node) -> list[str]:
    if not isinstance(node, nodes.Filter):
        return [] if (key := key_of(node)) is None else [key]
    given = [keyword.value for keyword in node.kwargs if keyword.key == "attribute"]
    given += node.args[:1] if node.name in _KEY_COMES_FIRST else node.args[1:2] if node.name == "join" else []
    paths = map(constant_text, given)
    return [key for path in paths if path for key in path.replace(",", ".").split(".") if not key.isdigit()]


def _tested_names(tree: nodes.Template) -> set[str]:
    """The keys and variables that stand in a condition or before a default."""
    names = {name for condition in _conditions(tree) for name in _names_in(condition)}
    for target, value in reversed(list(_assignments(tree))):
        if isinstance(target, nodes.Name) and target.name in names:
            names.update(_names_in(value))
    return names


def _assignments(tree: nodes.Template) -> Iterator[tuple[nodes.Node, nodes.Node]]:
    for node in tree.find_all(nodes.Stmt):
        if isinstance(node, nodes.Assign):
            yield node.target, node.node
        elif isinstance(node, nodes.With):
            yield from zip(node.targets, node.values, strict=True)


def _conditions(tree: nodes.Template) -> Iterator[nodes.Node]:
    for node in tree.find_all(nodes.Node):
        if isinstance(node, nodes.If | nodes.CondExpr | nodes.For) and node.test:
            yield node.test
        elif isinstance(node, nodes.Or | nodes.And):
            yield node.left
        elif isinstance(node, nodes.Test):
            yield node
        elif isinstance(node, nodes.Filter):
            if node.name in (*_DEFAULTS, *_SELECTORS, "select") or any(word.key == "default" for word in node.kwargs):
                yield node
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name):
            yield from node.args  # A macro may test what it is given.


def _names_in(expression: nodes.Node) -> Iterator[str]:
    for node in (expression, *expression.find_all(nodes.Expr)):
        yield from [node.name] if isinstance(node, nodes.Name) else _keys_read_by(node)
