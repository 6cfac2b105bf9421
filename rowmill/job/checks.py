import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_serializer, field_validator

from rowmill._util.secrets import redact
from rowmill.job.section import Section
from rowmill.job.written_out import parse_typed

# The start of JSON or YAML, unless it is that of a file's name, such as `[old] suite.json`.
_WRITTEN_OUT = re.compile(r"[\[{](?!.*\.(?:json|ya?ml)$)|-\s|\w+:\s", re.DOTALL)


class Checks(Section):
    """What the input must satisfy before a model loads, and the output before it is published."""

    input: list[dict[str, Any] | str] | str = Field(default_factory=list)
    """Great Expectations expectations as {type, kwargs}, or paths of saved suites."""
    output: list[dict[str, Any] | str] | str = Field(default_factory=list)
    """Written as for the input, or built-in suites: no_empty_answers, {suite: labels_from, values: [pos, neg]}."""
    max_failed_fraction: float = Field(default=0.01, ge=0, le=1)
    """The output is not published when more than this share of its rows failed."""
    on_invalid: Literal["refuse", "mark"] = "refuse"
    """Whether a broken record, or a row that breaks an input check, refuses the input or becomes a failed row."""

    @field_validator("input", "output", mode="before")
    @classmethod
    def _take_one_or_many(cls, given: Any) -> Any:
        given = _parsed(given)
        if given is None or given == "":
            return []
        if isinstance(given, str | Path):
            return str(given)
        return [_as_entry(_parsed(one)) for one in (given if isinstance(given, list | tuple) else [given])]

    @field_serializer("input", "output", when_used="json")
    def _hide_credentials(self, entries: Any) -> Any:
        return _with_redacted_suites(entries)


def _parsed(given: Any) -> Any:
    """A form's box holds text: a suite's name or path, or checks as a job file would have them."""
    if not isinstance(given, str):
        return given
    if not _WRITTEN_OUT.match(given.strip()):
        return given.strip()
    return parse_typed(given, "Write a check as {type: expect_column_to_exist, kwargs: {column: text}}.")


def _with_redacted_suites(entry: Any) -> Any:
    """Only a suite's address can hold a credential: an expectation's values are data."""
    if isinstance(entry, list):
        return [_with_redacted_suites(inner) for inner in entry]
    if isinstance(entry, dict):
        return entry | {"suite": _with_redacted_suites(entry["suite"])} if "suite" in entry else entry
    return redact(entry) if isinstance(entry, str) else entry


def _as_entry(given: Any) -> Any:
    """Python callers may pass Great Expectations' own expectations and suites; a job holds only their JSON."""
    saved = getattr(given, "configuration", given)
    if hasattr(saved, "to_json_dict"):
        return saved.to_json_dict()
    return str(given) if isinstance(given, Path) else given
