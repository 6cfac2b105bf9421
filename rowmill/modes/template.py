"""A prompt template in sandboxed Jinja. Row text is only ever a value in it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rowmill.errors import BadJob, RowError


class _Null(jinja2.ChainableUndefined):
    """A null cell: empty text under any filter, false in a test, and `null` as JSON."""

    __slots__ = ()


def _json(value: Any, **options: Any) -> str:
    # Jinja's own filter is for HTML: it would sort keys and turn every `<` and accent into an escape.
    default = lambda other: None if isinstance(other, jinja2.Undefined) else str(other)  # noqa: E731
    return json.dumps(value, ensure_ascii=False, default=default, **options)


_JINJA = ImmutableSandboxedEnvironment(
    keep_trailing_newline=True, undefined=_Null, finalize=lambda value: "" if value is None else value
)
_JINJA.filters["tojson"] = _json
_JINJA.tests["none"] = lambda value: value is None or isinstance(value, jinja2.Undefined)
# Either would give a row another key on every run.
del _JINJA.filters["random"], _JINJA.globals["lipsum"]
# A column may well be called `range`; as a global it would never count as one.
_GLOBALS = dict(_JINJA.globals)
_JINJA.globals.clear()


class Template:
    """`{{ row["Review Text"] }}` reaches a column whose name is not an identifier."""

    def __init__(self, source: str) -> None:
        try:
            tree = _JINJA.parse(source)
            self._template = _JINJA.from_string(source, _GLOBALS)
            free = meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            raise BadJob(
                f"prompt, line {error.lineno}: {error.message.rstrip('.') if error.message else 'bad syntax'}. "
                'Write a column as {{ text }} or {{ row["My Column"] }}, and literal braces inside {% raw %}.'
            ) from error
        called = {call.node.name for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
        items = [item for item in tree.find_all(nodes.Getitem) if _names_a_column(item)] if "row" in free else []
        self._uses_row = bool(items)
        names = [name.name for name in tree.find_all(nodes.Name) if name.name in free - (called & set(_GLOBALS))]
        names = [name for name in names if not (items and name == "row")] + [item.arg.as_const() for item in items]
        self.names: list[str] = list(dict.fromkeys(names))
        """The columns that it reads."""
        self._tree = tree
        self._format = None if items else _as_format_string(tree, self.names)

    @property
    def fixed_start(self) -> str:
        first = self._tree.body[0] if self._tree.body else None
        text = first.nodes[0] if isinstance(first, nodes.Output) else None
        return text.data if isinstance(text, nodes.TemplateData) else ""

    @property
    def fill(self) -> Callable[..., str] | None:
        """For a template that only fills in blanks: `render` for values that are not None, given one by one."""
        return None if self._format is None else self._format.format

    def outline(self) -> list[str | int]:
        """Its fixed texts and its columns, as positions in `names`, in the order in which they are written."""
        parts: list[str | int] = []
        for node in self._tree.find_all((nodes.TemplateData, nodes.Name, nodes.Getitem)):
            if isinstance(node, nodes.TemplateData):
                parts.append(node.data)
            elif isinstance(node, nodes.Getitem) and self._uses_row and _names_a_column(node):
                parts.append(self.names.index(node.arg.as_const()))
            elif isinstance(node, nodes.Name) and node.name in self.names:
                parts.append(self.names.index(node.name))
        return parts

    def render(self, values: list[Any]) -> str:
        """`values` go with `names`."""
        if self._format is not None:
            if None in values:
                values = ["" if value is None else value for value in values]
            return self._format.format(*values)
        row = {name: value for name, value in zip(self.names, values, strict=True) if value is not None}
        context: Mapping[str, Any] = {**row, "row": row} if self._uses_row else row
        try:
            return self._template.render(context)
        except Exception as error:  # A template can raise whatever its filters and operators raise.
            raise RowError("template", f"{error}") from error


def _names_a_column(item: nodes.Getitem) -> bool:
    of_row = isinstance(item.node, nodes.Name) and item.node.name == "row"
    return of_row and isinstance(item.arg, nodes.Const) and isinstance(item.arg.value, str)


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
