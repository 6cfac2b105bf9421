"""One expectation of a job, parsed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import great_expectations.expectations as gxe
import jsonschema
import pandas as pd

from rowmill.errors import did_you_mean
from rowmill.validation import column_types, like
from rowmill.validation.conditions import Condition
from rowmill.validation.results import shortened, shown

_COLUMN_KWARGS = ("column", "column_A", "column_B", "column_list")
_UNUSED = ("id", "meta", "notes", "batch_id", "result_format", "catch_exceptions", "rendered_content")
_NOT_PARAMETERS = (*_UNUSED, *_COLUMN_KWARGS, "severity", "description", "row_condition", "condition_parser", "mostly")
BOUNDS = ("min_value", "max_value", "strict_min", "strict_max")
_NAMED_BY_THE_TYPE = re.compile(r"value|value_(pairs_)?set|(regex|like_pattern|type)(_list)?|type_|sum_total|threshold")
_NEED_ANOTHER_TABLE = ("expect_query_results_to_match_comparison", "expect_table_row_count_to_equal_other_table")


@dataclass(frozen=True)
class Check:
    name: str
    expectation: Any
    """Great Expectations' object, without its row condition."""
    condition: Condition | None
    expected: str
    """What it asks, in words."""

    @classmethod
    def parse(cls, name: str, kwargs: Mapping[str, Any]) -> "Check":
        """Raises ValueError, with a message for the user."""
        if "_" not in name:  # A class's name, such as ExpectColumnToExist.
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
        used = {key: value for key, value in kwargs.items() if key not in _UNUSED}
        written = _build(name, {key: list(value) if isinstance(value, tuple) else value for key, value in used.items()})
        condition = Condition.of(getattr(written, "row_condition", None))
        runnable = like.as_regex(written) if name in like.TWINS else written
        if hasattr(runnable, "row_condition"):
            runnable = runnable.copy(update={"row_condition": None, "condition_parser": None})
        check = cls(name, runnable, condition, _in_words(name, written, condition))
        _refuse_impossible(check)
        return check

    @property
    def columns(self) -> list[str]:
        """The columns that it checks, as the user wrote them."""
        if self.name.startswith("expect_table_"):
            return []
        named = [self.get(kwarg) or [] for kwarg in _COLUMN_KWARGS]
        return [name for value in named for name in ([value] if isinstance(value, str) else value)]

    @property
    def blocking(self) -> bool:
        return bool(self.expectation.severity == "critical")

    def get(self, kwarg: str) -> Any:
        return getattr(self.expectation, kwarg, None)


def _classes(parent: Any) -> dict[str, Any]:
    """The expectations that descend from a class, the user's own too, by their type."""
    classes = {}
    for child in parent.__subclasses__():
        if child.expectation_type:  # An abstract class has none.
            classes[child.expectation_type] = child
        classes |= _classes(child)
    return classes


def _build(name: str, kwargs: Mapping[str, Any]) -> Any:
    known = _classes(gxe.Expectation)
    if name not in known:
        hint = did_you_mean(name, known) or " Great Expectations' gallery lists them."
        raise ValueError(f"there is no expectation {name}.{hint}")
    if name in _NEED_ANOTHER_TABLE:
        raise ValueError(f"{name} compares two tables of a database, and a job has one table. Remove it.")
    kind = known[name]
    takes = [field for field in kind.__fields__ if field not in (*_UNUSED, "windows", "library_metadata")]
    for key in kwargs:
        if key not in kind.__fields__:
            hint = did_you_mean(str(key), takes) or f" It takes {', '.join(takes)}."
            raise ValueError(f"{name} takes no {key}.{hint}")
    try:
        return kind(**kwargs)
    except Exception as error:  # Its validators raise errors of many classes.
        raise ValueError(f"{name}: {_causes(error)}. Correct its kwargs.") from error


def _causes(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return " ".join(str(error).split()).rstrip(".")
    # A field that takes several types reports once for each; the first is the usual one.
    causes: dict[str, str] = {}
    for problem in error.errors():
        causes.setdefault(problem["loc"][0], problem["msg"].rstrip("."))
    return "; ".join(cause if kwarg == "__root__" else f"{kwarg}: {cause}" for kwarg, cause in causes.items())


def _refuse_impossible(check: Check) -> None:
    """What Great Expectations would notice only when it meets a row."""
    try:
        low, high = check.get("min_value"), check.get("max_value")
        if type(low) is type(high) and low is not None and low > high:
            raise ValueError("min_value is more than max_value")
        if isinstance(check.expectation, gxe.ExpectColumnValuesToBeBetween) and low is None and high is None:
            raise ValueError("it needs min_value or max_value")
        for regex in check.get("regex_list") or [check.get("regex") or ""]:
            pd.Series(["x"]).astype(str).str.contains(regex)
        if schema := check.get("json_schema"):
            jsonschema.validators.validator_for(schema).check_schema(schema)
        if check.name in column_types.EXPECTATIONS:
            column_types.matcher(column_types.wanted(check.expectation))
    except Exception as error:
        cause = str(getattr(error, "message", error)).rstrip(".")
        raise ValueError(f"{check.name}: {cause}{'' if cause.endswith('?') else '. Correct its kwargs.'}") from error


def _in_words(name: str, expectation: Any, condition: Condition | None) -> str:
    given = {
        key: getattr(expectation, key)
        for key in expectation.__fields__
        if key in expectation.__fields_set__ and getattr(expectation, key) is not None
        if key not in _NOT_PARAMETERS or (key == "column_list" and name.startswith("expect_table_"))
    }
    words = re.sub(r"^expect_(column_(?!to_|type_)|table_|select_column_)?", "", name).replace("_", " ")
    if name.endswith("_between") and (bounds := _bounds(given)):
        words = words.removesuffix("between") + bounds
        given = {key: value for key, value in given.items() if key not in BOUNDS}
    for key, value in given.items():
        words += f" {shown(value)}" if _NAMED_BY_THE_TYPE.fullmatch(key) else f" ({key}: {shown(value)})"
    if (mostly := getattr(expectation, "mostly", 1)) < 1:
        words += f" in {100 * mostly:g}% of cases"
    if condition:
        words += f" where {condition}"
    return shortened(expectation.description or f"expected {words}", 400).rstrip(".")


def _bounds(given: dict[str, Any]) -> str:
    low, high = given.get("min_value"), given.get("max_value")
    sides = [
        ("more than" if given.get("strict_min") else "at least", low),
        ("less than" if given.get("strict_max") else "at most", high),
    ]
    return " and ".join(f"{words} {shown_number(bound)}" for words, bound in sides if bound is not None)


def shown_number(value: Any) -> str:
    """Great Expectations keeps every bound as a float, though the user wrote 5 and not 5.0."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else shown(value)
