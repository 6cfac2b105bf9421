"""A job from a YAML file and overrides."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import ValidationError

from rowmill._util.secrets import redact
from rowmill._util.urls import SQLITE, cannot_hold_a_store
from rowmill.errors import BadJob
from rowmill.job.job import Job
from rowmill.job.problems import describe_problems
from rowmill.job.python_objects import python_objects
from rowmill.job.steps import inherited_cascade
from rowmill.job.written_out import parse_yaml

_SUITE_SUFFIXES = (".json", ".yaml", ".yml")
_WHAT_TO_SEND = ("prompt", "messages", "input_column")


def load_job(base: str | Job | None, overrides: Mapping[str, Any]) -> Job:
    """A job file or a job, with some fields changed. Raises BadJob.

    An override's name may be dotted, as in `sampling.top_p`; a mapping changes only the keys that it has.
    """
    path = base if isinstance(base, str) else None
    values = _fields_of(base) if isinstance(base, Job) else _read(path) if path else {}
    for name, value in overrides.items():
        *parents, last = name.split(".")
        for parent in reversed(parents):
            last, value = parent, {last: value}
        values = _merged(values, {last: value})
    # Each replaces the others, so that a flag can change what a file sends.
    if any(map(overrides.get, _WHAT_TO_SEND)):
        values = {name: value for name, value in values.items() if name not in _WHAT_TO_SEND or name in overrides}
    # A worker's working folder may be a new one for each run.
    if path and not values.get("store") and cannot_hold_a_store(str(values.get("output") or values.get("input"))):
        values |= _anchored({"store": ".rowmill"}, _folder_of(path))
    try:
        return Job.model_validate(values)
    except ValidationError as error:
        lines = (f"{path}: {line}" if path else line for line in describe_problems(error, Job))
        raise BadJob(redact("\n".join(lines))) from None


def _fields_of(job: Job) -> dict[str, Any]:
    assigned = python_objects(dict(job))  # As by `job.input = frame`, which pydantic does not validate.
    fields = job.model_dump(exclude_defaults=True, exclude={*assigned, "steps"})
    if sampling := job.sampling.as_given():
        fields["sampling"] = sampling
    objects = {name: found for name in fields if (found := job._python_object(name))} | assigned
    return fields | {name: found.value for name, found in objects.items()} | ({"steps": job.steps} if job.steps else {})


def _read(path: str) -> dict[str, Any]:
    from rowmill._util.files import Location

    file = Location.of(path)
    try:
        values = parse_yaml(file.read())
    except FileNotFoundError:
        raise BadJob(f"{file}: there is no such job file. Check the path.") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{file} line {mark.line + 1}" if mark else file
        raise BadJob(
            f"{place}: this is not valid YAML: {problem}. Put quotes around a value that has `: `, `#` or `{{{{`."
        ) from None
    if not isinstance(values, dict):
        remedy = "To name a dataset, set input instead."
        raise BadJob(f"{file}: a job file holds lines of `field: value`. {remedy}")
    return _anchored(values, _folder_of(path))


def _folder_of(path: str) -> str:
    from rowmill._util.files import Location

    file = Location.of(path)
    return file.parent.path if file.is_local else path.rpartition("/")[0]


def _anchored(values: dict[str, Any], folder: str) -> dict[str, Any]:
    """Makes the relative paths relative to the job file's folder."""

    def anchor(path: Any) -> Any:
        if isinstance(path, str) and path.startswith(SQLITE):
            return SQLITE + anchor(path.removeprefix(SQLITE))
        if not isinstance(path, str) or not path or "://" in path or path.startswith(("/", "~")):
            return path
        slash = "/" if path.endswith("/") else ""
        if "://" in folder:
            protocol, _, rest = folder.partition("://")
            return f"{protocol}://{posixpath.normpath(f'{rest}/{path}')}" + slash
        return posixpath.normpath(f"{folder}/{path}") + slash

    def each(paths: Any) -> Any:
        return [anchor(path) for path in paths] if isinstance(paths, list) else paths

    def if_there(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: if_there(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [if_there(inner) for inner in value]
        label, equals, path = value.rpartition("=") if isinstance(value, str) else ("", "", "")
        is_path = ("/" in path or "." in path) and os.path.exists(anchor(path))
        return f"{label}{equals}{anchor(path)}" if is_path else value

    def suite(entry: Any) -> Any:
        if isinstance(entry, list):
            return [suite(inner) for inner in entry]
        if isinstance(entry, dict) and "suite" in entry:
            return entry | {"suite": suite(entry["suite"])}
        return anchor(entry) if isinstance(entry, str) and entry.endswith(_SUITE_SUFFIXES) else entry

    def change(section: Any, name: str, how: Any) -> None:
        if isinstance(section, dict) and name in section:
            section[name] = how(section[name])

    def function(name: Any) -> Any:
        module, _, attribute = str(name).rpartition(":")
        file = anchor(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
        return f"{file}:{attribute}" if module and os.path.exists(file) else name

    def model(name: Any) -> Any:
        if not isinstance(name, str):
            return name
        is_there = os.path.isfile if name.endswith(".gguf") else os.path.isdir
        return anchor(name) if is_there(anchor(name)) else function(name)

    for name in ("input", "output", "store"):
        change(values, name, anchor)
    if "://" not in folder:
        change(values, "scratch", anchor)
    change(values.get("checks"), "input", suite)
    change(values.get("checks"), "output", suite)
    change(values, "formatter", function)
    steps = values["steps"] if isinstance(values.get("steps"), list) else []
    for fields in (values, *(step for step in steps if isinstance(step, dict))):
        is_local = fields.get("engine") in ("python", "vllm", "transformers")
        is_hosted = fields.get("url", values.get("url")) or fields.get("engine", values.get("engine")) == "anthropic"
        if is_local or not is_hosted:
            change(fields, "model", model)
        change(fields, "tokenizer", model)
        change(fields, "engine_options", if_there)
        change(fields.get("image_access"), "folders", each)
        cascade = fields.get("cascade")
        if isinstance(cascade, dict) and not _is_hosted_cascade(cascade, values.get("cascade")):
            change(cascade, "model", model)
            change(cascade, "engine_options", if_there)
    return values


def _is_hosted_cascade(own: dict[str, Any], top: Any) -> bool:
    fields = (inherited_cascade(top, own) if isinstance(top, dict) else {}) | own
    return bool(fields.get("url")) or fields.get("engine") == "anthropic"


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for name, change in changes.items():
        nested = isinstance(change, dict) and isinstance(values.get(name), dict) and name != "output_schema"
        merged[name] = _merged(values[name], change) if nested else change
    return merged
