"""Checks that would give a meaningless verdict on a column of the wrong type, such as numbers that are still text."""

from collections.abc import Mapping
from datetime import date

import pyarrow as pa

from rowmill.job.settings import CheckSettings
from rowmill.validation.column_types import EXPECTATIONS as TYPE_EXPECTATIONS
from rowmill.validation.column_types import is_json, is_list, is_text
from rowmill.validation.expectation import Check
from rowmill.validation.fields import CannotRun, Field
from rowmill.validation.ready import NOT_BLANK

_ARITHMETIC = ("_mean_", "_median_", "_stdev_", "_sum_", "_quantile_", "_z_scores_", "_outliers")
_BOUNDED = tuple(f"expect_column_{what}_to_be_between" for what in ("values", "min", "max"))
_ORDERED = ("_increasing", "_decreasing", "_greater_than_b")


def refuse_type_error(
    settings: CheckSettings, check: Check, fields: Mapping[str, Field], types: Mapping[str, pa.DataType]
) -> None:
    """Raises CannotRun."""
    in_set = check.get("value_set") or []
    bounds = [check.get("min_value"), check.get("max_value")] if check.name in _BOUNDED else []
    numeric = any(word in check.name for word in _ARITHMETIC) or any(isinstance(b, int | float) for b in bounds)
    if check.name.endswith(("_be_equal", "_greater_than_b")):
        numeric = any(pa.types.is_integer(types[name]) or pa.types.is_floating(types[name]) for name in check.columns)
    # A list or a struct is is_checked by its printed form, which is never blank.
    needs_plain_values = in_set or numeric or check.get("regex") == NOT_BLANK
    for name, field in fields.items():
        is_checked = name in check.columns
        kind = types[name]
        if is_text(kind):
            is_compared = check.condition and name in check.condition.compared_with_numbers
            if (is_checked and numeric) or is_compared:
                raise CannotRun(f"{field} is text, and the check needs numbers. {_declare(settings, field, 'float')}.")
            if is_checked and check.name == "expect_column_values_to_be_between":
                raise CannotRun(f"{field} is text, and the check needs dates. {_declare(settings, field, 'date')}.")
            if is_checked and in_set and all(isinstance(value, int | float) for value in in_set):
                wanted = type(in_set[0]).__name__
                remedy = f"{_declare(settings, field, wanted)}, or quote the values."
                raise CannotRun(f"{field} is text, and the set holds none. {remedy}")
        elif is_checked and pa.types.is_timestamp(kind) and (days := [b for b in bounds if type(b) is date]):
            raise CannotRun(
                f"{field} holds times, and {days[0]} is a day. Write {days[0]}T00:00:00{'Z' if kind.tz else ''}."
            )
        elif is_checked and needs_plain_values and pa.types.is_struct(kind):
            raise CannotRun(f"{field} has fields. Name one of them, as in {field}.{kind.names[0]}.")
        elif is_checked and needs_plain_values and is_list(kind):
            raise CannotRun(f"{field} holds lists. Name their items, as {field}[].")


def hint(settings: CheckSettings, check: Check, fields: Mapping[str, Field], types: Mapping[str, pa.DataType]) -> str:
    """A sentence for a broken check whose column's type is the likely cause, or nothing."""
    for name in check.columns:
        if is_text(types[name]) and check.name.endswith(_ORDERED):
            return f" {fields[name]} is text, so 10 comes before 9. {_declare(settings, fields[name], 'int')}."
        if is_text(types[name]) and check.name in TYPE_EXPECTATIONS:
            return f" {_declare(settings, fields[name], 'int')}."
        if is_list(types[name]) and "_lengths_" in check.name:
            return " Great Expectations measures a list's printed form, not its number of items."
    return ""


def remedy(settings: CheckSettings, fields: Mapping[str, Field], types: Mapping[str, pa.DataType]) -> str:
    """For a check that pandas or Great Expectations could not run."""
    for name, kind in types.items():
        if is_json(kind):
            return f"{fields[name]} has values of several types. {_declare(settings, fields[name], 'float')}."
    return "Correct the check, or the column's type."


def _declare(settings: CheckSettings, field: Field, kind: str) -> str:
    if field.column == settings.output_column:
        return "Give the answer a type with output_schema"
    if field.column in settings.step_columns:
        return "Give it a type in its step, with output_schema or a cast"
    if field.steps:
        return "Change its type in the input"
    return f"Declare its type, as in input_schema: {{{field}: {kind}}}"
