"""Placeholders in another language's syntax, such as `{text}` or `$text`, which Jinja sends as plain text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

import jinja2

from rowmill.data.names import loose, match_column

_COLUMNS_SHOWN = 8
_NAMED = re.compile(
    r"""
    \\[a-zA-Z]{2,}(?:\{[^{}]*\})+                                 # LaTeX, as in \boxed{answer}: names nothing
    | \$?\{ (?P<braces>[^{}:!\n]+) (?:![rsa])? (?::[<>^.,\d]+[a-z%]?)? \}  # {text}, {price:.2f}, ${text}
    | \$ (?P<dollar>[^\W\d]\w*) (?![\w$])                         # $text, but not the formula $x$
    | %\( (?P<percent>[^()\n]+) \)[sdrf]                          # %(text)s
    """,
    re.VERBOSE,
)
_POSITIONAL = re.compile(r"(?<![\w\\^])\{\d*\}|%s\b")
_OF_ROW = re.compile(r"""row(?:\[["']?([^"'\]]+)["']?\]|\.(\w+))""")
_COLUMN_AND_KEYS = re.compile(r"""(\w+)((?:\.\w+|\[(?:\d+|"[^"]*"|'[^']*')\])+)""")


def placeholder(column: str, keys: str = "") -> str:
    """How a template uses a column."""
    name = column if column.isidentifier() else f'row["{column}"]'
    return f"{{{{ {name}{keys} }}}}"


def plain_texts(template: str) -> list[str]:
    """What a valid template sends as it is, less what its author has marked with `{% raw %}`."""
    texts, is_raw = [], False
    for _, kind, text in jinja2.Environment().lex(template):
        if kind in ("raw_begin", "raw_end"):
            is_raw = kind == "raw_begin"
        elif kind == "data" and not is_raw:
            texts.append(text)
    return texts


def corrections(texts: Iterable[str], columns: Sequence[str]) -> dict[str, str]:
    """Each placeholder in the texts that names a column, such as `{Text}`, and how Jinja writes it."""
    found = {written: _in_jinja(name, columns) for written, name in _named_placeholders(texts)}
    return {written: right for written, right in found.items() if right}


def instead(corrected: dict[str, str]) -> str:
    return f"{' and '.join(corrected.values())} instead of {' and '.join(corrected)}"


def remedy_for_no_column(templates: Sequence[str], columns: Sequence[str]) -> str:
    """For templates that use no column. They are refused anyway, so a misspelt name is worth a guess."""
    texts = [text for template in templates for text in plain_texts(template)]
    by_loose_name = {loose(column): column for column in columns}
    corrected, unknown = corrections(texts, columns), []
    for written, name in _named_placeholders(texts):
        if written not in corrected and name.isidentifier():
            if near := get_close_matches(loose(name), by_loose_name, n=1, cutoff=0.75):
                corrected[written] = placeholder(by_loose_name[near[0]])
            else:
                unknown.append(written)
    if not corrected:
        corrected = {text.strip(): placeholder(column) for text in texts if (column := match_column(text, columns))}
    if corrected:
        return f"Write {instead(corrected)}."
    unknown += [written for text in texts for written in _POSITIONAL.findall(text)]
    offered = ", ".join(map(placeholder, columns[:_COLUMNS_SHOWN] or ["text"]))
    offered += ", ..." if len(columns) > _COLUMNS_SHOWN else "."
    if unknown:
        return f"Instead of {unknown[0]}, write a column's name in double braces: {offered}"
    return f"Put in a column's name, in double braces: {offered}"


def _named_placeholders(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each as it is written, and the name in it."""
    for text in texts:
        for match in _NAMED.finditer(text):
            if match.lastgroup:
                yield match[0], match[match.lastgroup].strip()


def _in_jinja(name: str, columns: Sequence[str]) -> str | None:
    if column := match_column(name, columns):
        return placeholder(column)
    if (of_row := _OF_ROW.fullmatch(name)) and (column := match_column(of_row[1] or of_row[2], columns)):
        return placeholder(column)
    if (nested := _COLUMN_AND_KEYS.fullmatch(name)) and (column := match_column(nested[1], columns)):
        return placeholder(column, nested[2])
    return None
