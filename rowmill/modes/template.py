"""A prompt template in sandboxed Jinja. Row text is only ever a value in it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.visitor import NodeTransformer

from rowmill.errors import BadJob, RowError
from rowmill.modes.nested_keys import constant_text, key_of, key_uses, spelling_of
from rowmill.modes.prompt_limit import MOST_CHARACTERS, check_length
from rowmill.modes.sandbox import NOT_TEXT, Sandbox


class Template:
    """`{{ row["Review Text"] }}` reaches a column whose name is not an identifier."""

    def __init__(self, source: str, field: str = "prompt") -> None:
        """`field` is where the job has it, for messages."""
        self.source, self.field = source, field
        self._jinja = jinja = Sandbox()
        try:
            self._tree = tree = jinja.parse(source)
            free = meta.find_undeclared_variables(tree)
            self._template = jinja.from_string(_Rewriter().visit(jinja.parse(source)), jinja.functions)
        except jinja2.TemplateSyntaxError as error:
            raise BadJob(
                f"{field}, line {error.lineno}: {error.message.rstrip('.') if error.message else 'bad syntax'}. "
                'Write a column as {{ text }} or {{ row["My Column"] }}, and literal braces inside {% raw %}.'
            ) from error
        called = {call.node.name for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
        self._of_row = _columns_of_row(tree, field) if "row" in free else {}
        free -= (called & set(jinja.functions)) | ({"row"} if self._of_row else set())
        names = [name.name for name in tree.find_all(nodes.Name) if name.name in free]
        self.names: list[str] = list(dict.fromkeys([*names, *self._of_row.values()]))
        """The columns that it reads."""
        self.keys = jinja.keys
        """The keys inside those that it reads, and which of them the rows so far have had."""
        columns = {spelling_of(node) for node in tree.find_all(nodes.Expr) if id(node) in self._of_row}
        self.keys.uses.update((spelling, use) for spelling, use in key_uses(tree).items() if spelling not in columns)
        self._has_loop = tree.find(nodes.For) is not None
        self._format = None if self._of_row else _as_format_string(tree, self.names)
        self._blanks = Counter(part for part in self.outline() if isinstance(part, int))
        self.longest_value = (MOST_CHARACTERS - len(source)) // max(1, self._blanks.total())
        """With no value longer than this, `fill` stays within the limit of a prompt."""

    @property
    def fixed_start(self) -> str:
        first = self._tree.body[0] if self._tree.body else None
        text = first.nodes[0] if isinstance(first, nodes.Output) else None
        return text.data if isinstance(text, nodes.TemplateData) else ""

    @property
    def fill(self) -> Callable[..., str] | None:
        """For a template that only fills in blanks: `render` for text and numbers, given one by one."""
        return None if self._format is None else self._format.format

    def outline(self) -> list[str | int]:
        """Its fixed texts and its columns, as positions in `names`, in the order in which they are written."""
        parts: list[str | int] = []
        for node in self._tree.find_all((nodes.TemplateData, nodes.Expr)):
            if isinstance(node, nodes.TemplateData):
                parts.append(node.data)
            elif id(node) in self._of_row:
                parts.append(self.names.index(self._of_row[id(node)]))
            elif isinstance(node, nodes.Name) and node.name in self.names:
                parts.append(self.names.index(node.name))
        return parts

    def render(self, values: list[Any]) -> str:
        """`values` go with `names`. Raises RowError."""
        text = self._run(values) if self._format is None else self._format.format(*self._as_texts(values))
        check_length(len(text))
        return text

    def _as_texts(self, values: list[Any]) -> list[str]:
        texts, length = [], 0
        for position, value in enumerate(values):
            if type(value) is bytes:
                raise RowError("template", NOT_TEXT)
            texts.append(text := "" if value is None else str(value))
            length += len(text) * self._blanks[position]
        check_length(length)
        return texts

    def _run(self, values: list[Any]) -> str:
        row = {name: value for name, value in zip(self.names, values, strict=True) if value is not None}
        context: Mapping[str, Any] = {**row, "row": row} if self._of_row else row
        self._jinja.written = 0
        try:
            return _joined(self._template.generate(context)) if self._has_loop else self._template.render(context)
        except RowError:
            raise
        except jinja2.UndefinedError as error:
            remedy = "Allow for that, as with | default(0)"
            raise RowError("template", f"{error}: the value is empty in this row. {remedy}") from error
        except Exception as error:  # A template can raise whatever its filters and operators raise.
            raise RowError("template", f"{error}") from error


def _joined(pieces: Iterable[str]) -> str:
    """Stops a loop as soon as it has written too much."""
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MOST_CHARACTERS:
            check_length(length)
    return "".join(kept)


class _Rewriter(NodeTransformer):
    """Hands to the sandbox what Jinja has no hook for: whether `a.b` is called, where it is written, and `a ~ b`."""

    def visit_Getattr(self, node: nodes.Getattr | nodes.Getitem) -> nodes.Node:
        if (key := key_of(node)) is None:
            return self.generic_visit(node)
        spelling = spelling_of(node)
        return _filter(self.visit(node.node), "_key", key, spelling)

    visit_Getitem = visit_Getattr

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        function = node.node
        if isinstance(function, nodes.Getattr | nodes.Getitem) and (name := key_of(function)):
            node.node = _filter(function.node, "_method", name)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _filter(nodes.List([self.visit(part) for part in node.nodes], lineno=node.lineno), "_concat")


def _filter(value: nodes.Expr, name: str, *arguments: str) -> nodes.Filter:
    return nodes.Filter(value, name, list(map(nodes.Const, arguments)), [], None, None, lineno=value.lineno)


def _columns_of_row(tree: nodes.Template, field: str) -> dict[int, str]:
    """The column that each use of `row` names, by the id of its node. Without a `row["..."]`, `row` is a column."""
    uses = list(_uses_of_row(tree, tree))
    if not any(isinstance(parent, nodes.Getitem) and key_of(parent) is not None for parent, _ in uses):
        return {}
    columns = {}
    for parent, grandparent in uses:
        name = key_of(parent)
        if isinstance(grandparent, nodes.Call) and grandparent.node is parent:
            name = constant_text(grandparent.args[0]) if name == "get" and grandparent.args else None
        if isinstance(parent, nodes.Operand) and parent.op in ("in", "notin"):
            name = constant_text(grandparent.expr) if isinstance(grandparent, nodes.Compare) else None
        if name is None:
            line = parent.lineno or grandparent.lineno
            raise BadJob(
                f"{field}, line {line}: row holds only the columns that the prompt names. "
                'Write each one out, as in {{ row["My Column"] }}.'
            )
        columns[id(parent)] = name
    return columns


def _uses_of_row(node: nodes.Node, parent: nodes.Node) -> Iterator[tuple[nodes.Node, nodes.Node]]:
    """The two nodes around each `row` that is not a loop's or a macro's own variable."""
    children = list(node.iter_child_nodes())
    if isinstance(node, nodes.For) and _binds_row([node.target]):
        children = [node.iter, *node.else_]
    elif isinstance(node, nodes.Macro) and _binds_row(node.args):
        children = [*node.defaults]
    for child in children:
        if isinstance(child, nodes.Name) and (child.name, child.ctx) == ("row", "load"):
            yield node, parent
        else:
            yield from _uses_of_row(child, node)


def _binds_row(targets: Iterable[nodes.Node]) -> bool:
    names = (name for target in targets for name in (target, *target.find_all(nodes.Name)))
    return any(isinstance(name, nodes.Name) and name.name == "row" for name in names)


def _as_format_string(tree: nodes.Template, names: list[str]) -> str | None:
    """Most templates only fill in blanks, which `str.format` does ten times faster."""
    pieces = []
    for statement in tree.body:
        if not isinstance(statement, nodes.Output):
            return None
        for node in statement.nodes:
            if isinstance(node, nodes.TemplateData):
                pieces.append(node.data.replace("{", "{{").replace("}", "}}"))
            elif isinstance(node, nodes.Name) and node.name in names:
                pieces.append(f"{{{names.index(node.name)}!s}}")
            else:
                return None
    return "".join(pieces)
