"""An expectation's row_condition: the columns that it reads, and whether one row is enough to decide it."""

import ast
import keyword
import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`((?:``|[^`])*)`""")
_ROW_WISE = {
    *("isnull", "notnull", "isna", "notna", "isin", "between", "abs", "round"),
    *("str", "len", "contains", "match", "fullmatch", "startswith", "endswith", "lower", "upper", "strip"),
    *("dt", "year", "month", "day", "hour", "minute", "date", "dayofweek"),
}
_PANDAS_NAMES = {"index", "inf", "Inf", "Timestamp", "datetime"}


@dataclass(frozen=True)
class Condition:
    query: str
    """For DataFrame.query, as Great Expectations would pass it."""
    columns: tuple[str, ...]
    compared_with_numbers: frozenset[str]
    is_row_wise: bool
    """False for one like `price > price.mean()`, which one piece cannot answer."""

    @classmethod
    def of(cls, row_condition: Any) -> "Condition | None":
        if row_condition is None:
            return None
        query = _as_query(row_condition.dict())
        if not query.strip():
            return None
        tree, quoted = _parse(query)
        nodes = list(ast.walk(tree))
        functions = {node.func for node in nodes if isinstance(node, ast.Call)}
        modules = {node.value for node in functions if isinstance(node, ast.Attribute) and _is_module(node.value)}
        names = [node.id for node in nodes if isinstance(node, ast.Name) and node not in functions | modules]
        compared = [name for node in nodes for name in _compared_with_numbers(node)]
        return cls(
            query,
            columns=tuple(dict.fromkeys(quoted.get(name, name) for name in names)),
            compared_with_numbers=frozenset(quoted.get(name, name) for name in compared),
            is_row_wise=all(_is_row_wise(node) for node in nodes),
        )

    def __str__(self) -> str:
        return self.query

    def may_lack(self, name: str) -> bool:
        """Whether pandas gives the name a meaning of its own when no column has it."""
        return name in _PANDAS_NAMES

    def select(self, frame: pd.DataFrame) -> pd.DataFrame:
        # Python's engine: numexpr, where it is installed, is used only for long frames.
        chosen = frame.eval(self.query, engine="python", local_dict={}, global_dict={})
        if not isinstance(chosen, pd.Series) or pd.api.types.infer_dtype(chosen) not in ("boolean", "empty"):
            raise ValueError(f"the row_condition {self.query} is not true or false for every row")
        return frame[chosen.to_numpy(dtype=bool)]


def _as_query(saved: dict[str, Any]) -> str:
    """A pandas query for a condition in the form that a saved suite holds."""
    kind = saved["type"]
    if kind == "pass_through":
        return saved["pass_through_filter"]
    if kind in ("and", "or"):
        return "(" + f" {kind} ".join(map(_as_query, saved["conditions"])) + ")"
    if kind not in ("nullity", "comparison", "column_comparison"):
        raise ValueError(f"cannot run a row_condition of type {kind}. Write it as a pandas query.")
    column = _quoted(saved["column"]["name"])
    if kind == "nullity":
        return f"{column}.isnull()" if saved["is_null"] else f"~{column}.isnull()"
    operator = str(saved["operator"])
    if kind == "column_comparison":
        other = _quoted(saved["other_column"]["name"])
        return f"({column} {operator} {other} and ~{column}.isnull() and ~{other}.isnull())"
    if operator in ("IN", "NOT_IN"):
        return f"{column} {'in' if operator == 'IN' else 'not in'} {list(saved['parameter'])!r}"
    return f"{column} {operator} {saved['parameter']!r}"


def _quoted(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def _parse(query: str) -> tuple[ast.Expression, dict[str, str]]:
    """The query as Python, and the name in backticks that each made-up identifier stands for."""
    quoted: dict[str, str] = {}

    def as_identifier(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        alias = f"_quoted_{len(quoted)}"
        quoted[alias] = match[2].replace("``", "`")
        return alias

    try:
        return ast.parse(_QUOTED.sub(as_identifier, query).strip(), mode="eval"), quoted
    except SyntaxError as error:
        example = '`output.label` == "pos" and stars > 3'
        raise ValueError(f"cannot read the row_condition {query}. Write it like: {example}") from error


def _is_module(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "datetime"


def _is_row_wise(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _ROW_WISE or _is_module(node.value)
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "isin":
        return all(isinstance(argument, ast.List | ast.Tuple) for argument in node.args)
    if isinstance(node, ast.Compare) and any(isinstance(operator, ast.In | ast.NotIn) for operator in node.ops):
        return all(isinstance(side, ast.List | ast.Tuple) for side in node.comparators)
    return not isinstance(node, ast.Subscript)


def _compared_with_numbers(node: ast.AST) -> list[str]:
    sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
    return [side.id for side in sides if isinstance(side, ast.Name)] if any(map(_is_number, sides)) else []


def _is_number(node: ast.AST) -> bool:
    if isinstance(node, ast.List | ast.Tuple):
        return bool(node.elts) and all(map(_is_number, node.elts))
    if isinstance(node, ast.UnaryOp):
        return _is_number(node.operand)
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)
