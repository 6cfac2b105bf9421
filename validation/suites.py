"""From a job's `checks.input` or `checks.output` to a flat list of checks."""

import inspect
import json
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Literal

import yaml

from rowmill._util.files import Location
from rowmill._util.secrets import redact
from rowmill.errors import BadJob, StorageError, did_you_mean
from rowmill.job.settings import CheckSettings
from rowmill.job.written_out import parse_yaml
from rowmill.validation.expectation import Check
from rowmill.validation.ready import READY

Side = Literal["input", "output"]
_BESIDE_KWARGS = ("severity", "description")
_KEYS = ("type", "kwargs", *_BESIDE_KWARGS, "expectation_type", "expectation_context", "meta", "notes", "id")
_ALSO_SAVED = ("rendered_content", "success_on_last_run", "ge_cloud_id")
_EXAMPLE = "{type: expect_column_values_to_be_unique, kwargs: {column: id}}"


def load_checks(settings: CheckSettings, side: Side) -> list[Check]:
    """Raises BadJob."""
    entries = getattr(settings.checks, side)
    checks: list[Check] = []
    for number, entry in enumerate([entries] if isinstance(entries, str) else entries, 1):
        try:
            checks += _of_entry(settings, side, {"suite": entry} if isinstance(entry, str) else entry)
        except ValueError as error:
            raise BadJob(f"checks.{side}, entry {number}: {error}") from error
    return checks


def _of_entry(settings: CheckSettings, side: Side, entry: dict[str, Any]) -> list[Check]:
    if "expectations" in entry:
        return list(_of_suite("the suite", entry, {}))
    if "suite" not in entry:
        return [_of_expectation(entry, {})]
    name = str(entry["suite"])
    parameters = {key: value for key, value in entry.items() if key != "suite"}
    if name in READY:
        severity = parameters.pop("severity", "critical")
        return [_of_expectation(one | {"severity": severity}, {}) for one in _ready(settings, side, name, parameters)]
    if "." not in name and "/" not in name:
        hint = f" Write an expectation as {_EXAMPLE}." if name.startswith("expect_") else did_you_mean(name, READY)
        raise ValueError(f"there is no built-in suite {name}: they are {', '.join(READY)}.{hint}")
    if name not in settings.saved_suites:
        settings.saved_suites[name] = _read(settings, name)
    return list(_of_suite(redact(name), deepcopy(settings.saved_suites[name]), parameters))


def _ready(settings: CheckSettings, side: Side, name: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    if side == "input":
        raise ValueError(f"{name} judges answers. Move it to checks.output.")
    takes = dict(list(inspect.signature(READY[name]).parameters.items())[1:])
    _refuse_unknown(name, parameters, [*takes, "severity"])
    for key, parameter in takes.items():
        if parameter.default is parameter.empty and key not in parameters:
            raise ValueError(f"{name} needs {key}. Write it as {{suite: {name}, {key}: [...]}}.")
    return READY[name](settings.output_column, **parameters)


def _read(settings: CheckSettings, path: str) -> Any:
    location = Location.of(path, settings.storage_options)
    try:
        content = location.read()
        return parse_yaml(content) if path.lower().endswith((".yaml", ".yml")) else json.loads(content)
    except FileNotFoundError as error:
        raise ValueError(f"there is no suite at {location}. Correct the path.") from error
    except StorageError as error:
        raise ValueError(str(error)) from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{location} cannot be read as a suite: {cause}. Correct it, or save it again.") from error


def _of_suite(name: str, suite: Any, parameters: dict[str, Any]) -> Iterator[Check]:
    suite = suite if isinstance(suite, dict) else {"expectations": suite}
    if not isinstance(expectations := suite.get("expectations"), list):
        raise ValueError(f"{name} has no list of expectations. Give a suite that Great Expectations saved.")
    severity = {"severity": parameters.pop("severity")} if "severity" in parameters else {}
    _refuse_unknown(name, parameters, [*dict.fromkeys(_placeholders(expectations)), "severity"])
    defaults = suite.get("suite_parameters") or suite.get("evaluation_parameters") or {}
    for number, entry in enumerate(expectations, 1):
        try:
            yield _of_expectation(entry | severity if isinstance(entry, dict) else {}, defaults | parameters)
        except ValueError as error:
            raise ValueError(f"{name}, expectation {number}: {error}") from error


def _of_expectation(entry: dict[str, Any], parameters: dict[str, Any]) -> Check:
    name, kwargs = entry.get("type") or entry.get("expectation_type"), entry.get("kwargs") or {}
    if not isinstance(name, str) or not isinstance(kwargs, dict):
        raise ValueError(f"a check needs a type and kwargs, as in {_EXAMPLE}, or a suite.")
    for key in entry:
        if key not in (*_KEYS, *_ALSO_SAVED):
            hint = did_you_mean(str(key), _KEYS) or " Move it into kwargs."
            raise ValueError(f"{name} has {key} beside its type.{hint}")
    kwargs = {key: _filled(value, parameters) for key, value in kwargs.items()}
    return Check.parse(name, kwargs | {key: entry[key] for key in _BESIDE_KWARGS if entry.get(key)})


def _placeholders(expectations: list[Any]) -> Iterator[str]:
    for entry in expectations:
        kwargs = entry.get("kwargs") if isinstance(entry, dict) else None
        for value in kwargs.values() if isinstance(kwargs, dict) else ():
            if isinstance(value, dict) and "$PARAMETER" in value:
                yield str(value["$PARAMETER"])


def _filled(value: Any, parameters: dict[str, Any]) -> Any:
    if not isinstance(value, dict) or "$PARAMETER" not in value:
        return value
    if (name := str(value["$PARAMETER"])) not in parameters:
        raise ValueError(f"the suite parameter {name} has no value. Give it as {{suite: PATH, {name}: VALUE}}.")
    return parameters[name]


def _refuse_unknown(suite: str, parameters: dict[str, Any], takes: list[str]) -> None:
    for key in parameters:
        if key not in takes:
            hint = did_you_mean(key, takes) or f" It takes {', '.join(takes)}."
            raise ValueError(f"{suite} takes no {key}.{hint}")
