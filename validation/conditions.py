"""An expectation's row_condition: the columns that it reads, and whether one row is enough to decide it."""

import ast
import re
from dataclasses import dataclass

import pandas as pd
from great_expectations.execution_engine import PandasExecutionEngine

_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`((?:``|[^`])*)`""")
_ROW_BY_ROW = {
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
    row_by_row: bool
    """False for one like `price > price.mean()`, which a batch cannot answer."""

    @classmethod
    def of(cls, written: object) -> "Condition | None":
        if written is None:
            return None
        query = getattr(written, "pass_through_filter", None)
        if query is None:
            query = PandasExecutionEngine().condition_to_filter_clause(written)
        if not query.strip():
            return None
        tree, quoted = _parse(query)
        nodes = list(ast.walk(tree))
        functions = {node.func for node in nodes if isinstance(node, ast.Call)}
        modules = {node.value for node in functions if isinstance(node, ast.Attribute) and _is_module(node.value)}
        names = [node.id for node in nodes if isinstance(node, ast.Name) and node not in functions | modules]
        return cls(
            query,
            tuple(dict.fromkeys(quoted.get(name, name) for name in names)),
            frozenset(quoted.get(name, name) for node in nodes for name in _compared_with_numbers(node)),
            all(_is_row_by_row(node) for node in nodes),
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


def _parse(query: str) -> tuple[ast.Expression, dict[str, str]]:
    quoted: dict[str, str] = {}

    def as_identifier(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        quoted[alias := f"_quoted_{len(quoted)}"] = match[2].replace("``", "`")
        return alias

    try:
        return ast.parse(_QUOTED.sub(as_identifier, query).strip(), mode="eval"), quoted
    except SyntaxError as error:
        example = '`output.label` == "pos" and stars > 3'
        raise ValueError(f"cannot read the row_condition {query}. Write it like: {example}") from error


def _is_module(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "datetime"


def _is_row_by_row(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _ROW_BY_ROW or _is_module(node.value)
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
