"""What the text of a SQL expression says, by DuckDB's own parser."""

import json
from collections.abc import Iterator
from typing import Any

import duckdb

from rowmill.errors import BadJob

_REFUSED = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column by its position",
}
# The parser takes these for columns.
_CONSTANTS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


def columns_in(text: str, field: str, database: duckdb.DuckDBPyConnection) -> list[str]:
    """The names that it reads. Raises BadJob unless it is one expression, which sees nothing but its row's values."""
    try:
        duckdb.SQLExpression(text)
    except duckdb.Error as error:
        raise BadJob(
            f"{field}: {text} is not a SQL expression: {cause_of(error)}. Put text in 'single quotes', and a column "
            'whose name is a keyword or has spaces in "double quotes". Write a column without {{ }}.'
        ) from None
    [(parsed,)] = database.execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchall()
    [tree] = json.loads(parsed)["statements"][0]["node"]["select_list"]
    if tree["alias"]:
        raise BadJob(f"{field}: {text} has {tree['alias']} after its end. Remove that, or put an operator before it.")
    return [name for name in dict.fromkeys(_names(tree, frozenset(), field)) if name.lower() not in _CONSTANTS]


def cause_of(error: Exception) -> str:
    """DuckDB's message, without its kind, its advice on settings and the lines that quote the query."""
    message = str(error).partition("\n")[0].partition("Error: ")[2].partition(" Use TRY(")[0]
    return message.rstrip(".!")[:300] or type(error).__name__


def _names(node: Any, variables: frozenset[str], field: str) -> Iterator[str]:
    if isinstance(node, list):
        for inner in node:
            yield from _names(inner, variables, field)
    if not isinstance(node, dict):
        return
    kind = node.get("class")
    if kind in _REFUSED:
        raise BadJob(f"{field}: it uses {_REFUSED[kind]}. Write it with the row's columns, by name, and functions.")
    if kind == "LAMBDA" and node["syntax_type"] == "LAMBDA_KEYWORD":
        own = {name.lower() for name in _names(node["lhs"], frozenset(), field)}
        yield from _names(node["expr"], variables | own, field)
        return
    # In `text.upper()`, the column stands where a function's schema would.
    path = node["column_names"] if kind == "COLUMN_REF" else node.get("qualified_name", {}).get("path", [])[:-1]
    if path and path[0].lower() not in variables and (kind == "COLUMN_REF" or path != ["main"]):
        yield path[0]
    yield from _names(list(node.values()), variables, field)
