"""The job's fields in a command's help: the common ones explained, then the rest by task."""

import textwrap
import typing

import click
from pydantic.fields import FieldInfo

from rowmill.job.field_groups import fields_by_task
from rowmill.job.job import Job

_COMMON = ("input", "output", "model", "prompt", "system", "sampling.max_tokens", "choices", "mode", "url")
_WIDEST_FLAG = 26
_SPELLING = [
    ("--max-tokens 64", "Write - or _ as you like. A nested field's last name is enough."),
    ("--stop END --stop STOP", "A list takes a repeated flag, or JSON."),
    ("--headers.X-Team search", "A mapping takes one key a flag, or JSON."),
]


def write_common_fields(formatter: click.HelpFormatter) -> None:
    fields = Job.field_paths()
    with formatter.section("The job fields that most runs need"):
        formatter.write_dl([(f"--{path.rpartition('.')[2]}", _describe(fields[path])) for path in _COMMON])


def write_other_fields(formatter: click.HelpFormatter, *, explained: bool) -> None:
    groups = {title: _leaves(names) for title, names in fields_by_task(Job).items()}
    if explained:
        for title, fields in groups.items():
            with formatter.section(title):
                rows = [(f"--{path}", _describe(field)) for path, field in fields.items()]
                formatter.write_dl(rows, col_max=_WIDEST_FLAG)
    else:
        with formatter.section("All job fields, by task (--help-all explains them)"):
            for title, fields in groups.items():
                _write_names(formatter, title, list(fields))
    with formatter.section("How to write a field as a flag"):
        formatter.write_dl(_SPELLING)


def _write_names(formatter: click.HelpFormatter, title: str, paths: list[str]) -> None:
    formatter.write_text(f"{title}:")
    indent = " " * (formatter.current_indent + formatter.indent_increment)
    flags = " ".join(f"--{path}" for path in paths)
    # Click's own wrapping may end a line after a flag's dashes.
    for line in textwrap.wrap(flags, formatter.width - len(indent), break_on_hyphens=False):
        formatter.write(f"{indent}{line}\n")


def _leaves(names: list[str]) -> dict[str, FieldInfo]:
    """The fields of these names, with each section replaced by the fields in it."""
    fields = Job.field_paths()
    sections = {path.rpartition(".")[0] for path in fields}
    leaves = [path for path in fields if path not in sections]
    return {path: fields[path] for name in names for path in leaves if path.partition(".")[0] == name}


def _describe(field: FieldInfo) -> str:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    values = [value for kind in kinds if typing.get_origin(kind) is typing.Literal for value in typing.get_args(kind)]
    return f"{field.description or ''} [{' | '.join(values)}]" if values else field.description or ""
