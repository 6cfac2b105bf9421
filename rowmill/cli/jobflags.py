"""A job from a file and flags. Every field of `Job` is a flag of the same name."""

import json
import types
import typing
from collections.abc import Sequence
from typing import Any

import click
import yaml

from rowmill._util.secrets import hide
from rowmill.cli.jobhelp import write_common_fields, write_other_fields
from rowmill.errors import BadJob, did_you_mean
from rowmill.job.arguments import paths_ending_in
from rowmill.job.job import Job
from rowmill.job.job_file import load_job
from rowmill.job.section import Section
from rowmill.job.split import credentials
from rowmill.job.written_out import parse_yaml


class JobCommand(click.Command):
    """A command that takes `[JOB.yaml] [--field value ...]` beside its own options.

    Its function gets `job`; the file and the overrides that made it are in the context's `meta`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        help_all = "Show this message with every job field explained."
        self.params.append(
            click.Option(["--help-all"], is_flag=True, is_eager=True, expose_value=False, callback=_help, help=help_all)
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {name: param for param in self.get_params(ctx) for name in (*param.opts, *param.secondary_opts)}
        kept, files, flags = [], [], []
        words = list(args)
        while words:
            word = words.pop(0)
            name, equals, value = word.partition("=")
            if param := own.get(name) or own.get(name.replace("_", "-")):
                takes_value = not equals and not getattr(param, "is_flag", False) and words
                kept += [name.replace("_", "-") + equals + value, *([words.pop(0)] if takes_value else [])]
            elif word.startswith("--"):
                path = _field_path(name, own)
                given = equals or not words or (_kinds(path) == {bool} and words[0].lower() not in ("true", "false"))
                flags.append((path, (value if equals else None) if given else words.pop(0)))
            else:
                files.append(word)
        rest = super().parse_args(ctx, kept)
        if len(files) > 1:
            raise BadJob(f"{files[1]}: only one job file is taken. Put quotes around a value with spaces, or a glob.")
        ctx.meta.update(job_file=files[0] if files else None, overrides=_overrides(flags))
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["job"] = load_job(ctx.meta["job_file"], ctx.meta["overrides"])
        for secret in credentials(ctx.params["job"]):
            hide(secret)
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[JOB.yaml]", "[--FIELD VALUE]...", "[OPTIONS]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_common_fields(formatter)
        super().format_options(ctx, formatter)
        write_other_fields(formatter, explained=ctx.meta.get("help_all", False))


def _help(ctx: click.Context, param: click.Parameter, is_given: bool) -> None:
    if is_given:
        ctx.meta["help_all"] = True
        click.echo(ctx.get_help())
        ctx.exit()


def _field_path(flag: str, own: dict[str, Any]) -> str:
    name, fields = flag.removeprefix("--").replace("-", "_"), Job.field_paths()
    if name in fields:
        return name
    if mapping := next((path for path in fields if name.startswith(f"{path}.") and dict in _kinds(path)), None):
        # The keys inside a mapping are the user's own, so their dashes stay.
        return mapping + flag.removeprefix("--")[len(mapping) :]
    nested = paths_ending_in(name)
    if len(nested) == 1:
        return nested[0]
    known = [*(f"--{path}" for path in fields), *(f"--{path.rpartition('.')[2]}" for path in fields), *own]
    hint = f" Say which: --{' or --'.join(nested)}." if nested else did_you_mean(f"--{name}", known)
    raise BadJob(f"There is no option {flag}.{hint or ' --help lists them.'}")


def _kinds(path: str) -> set[Any]:
    """The outer types that a field takes; none for a key inside a mapping."""
    field = Job.field_paths().get(path)
    if field is None:
        return set()
    is_union = typing.get_origin(field.annotation) in (types.UnionType, typing.Union)
    members = typing.get_args(field.annotation) if is_union else [field.annotation]
    kinds = {typing.get_origin(member) or member for member in members} - {type(None)}
    return {Section if isinstance(kind, type) and issubclass(kind, Section) else kind for kind in kinds}


def _overrides(flags: Sequence[tuple[str, str | None]]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for path, text in flags:
        kinds = _kinds(path)
        if text is None and kinds != {bool}:
            raise BadJob(f"--{path} needs a value. Put one after it.")
        value = True if text is None else _value(path, text, kinds)
        if path == "choices" and isinstance(value, str) and sum(other == path for other, _ in flags) == 1:
            value = _names(value)
        if list in kinds and (path in overrides or str not in kinds or isinstance(value, dict)):
            value = [*_as_list(overrides.get(path, [])), *_as_list(value)]
        overrides[path] = value
    return overrides


def _value(path: str, text: str, kinds: set[Any]) -> Any:
    if list in kinds:
        try:  # Strict JSON, so that a stop text such as [END] stays text.
            value = json.loads(text)
        except ValueError:
            if path == "select":
                return _names(text)
            takes_mappings = path.startswith("checks.") or path in ("steps", "messages", "tools")
            return _yaml(path, text) if takes_mappings and text.startswith(("[", "{")) else text
        return value if isinstance(value, list | dict) else text
    if kinds & {dict, Section}:
        return _yaml(path, text)
    if kinds or path.startswith("metrics."):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.strip("[]").split(",")]


def _yaml(path: str, text: str) -> Any:
    try:
        return parse_yaml(text)
    except yaml.YAMLError as error:
        raise BadJob(f"--{path}: its value is not JSON or YAML: {getattr(error, 'problem', error)}.") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
