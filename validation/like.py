"""SQL's LIKE expectations, which Great Expectations runs only in a database, as their regular-expression twins."""

import re
from typing import Any

import great_expectations.expectations as gxe

TWINS = {
    "expect_column_values_to_match_like_pattern": gxe.ExpectColumnValuesToMatchRegex,
    "expect_column_values_to_match_like_pattern_list": gxe.ExpectColumnValuesToMatchRegexList,
    "expect_column_values_to_not_match_like_pattern": gxe.ExpectColumnValuesToNotMatchRegex,
    "expect_column_values_to_not_match_like_pattern_list": gxe.ExpectColumnValuesToNotMatchRegexList,
}
_WILDCARDS = {"%": ".*", "_": "."}


def as_regex(expectation: Any) -> Any:
    twin = TWINS[expectation.expectation_type]
    kwargs = {key: getattr(expectation, key) for key in ("column", "mostly", "severity")}
    escape = getattr(expectation, "escape", None)
    if hasattr(expectation, "like_pattern"):
        return twin(**kwargs, regex=_regex(expectation.like_pattern, escape))
    if "match_on" in twin.__fields__:
        kwargs["match_on"] = expectation.match_on
    return twin(**kwargs, regex_list=[_regex(pattern, escape) for pattern in expectation.like_pattern_list])


def _regex(pattern: str, escape: str | None) -> str:
    # Each part is one character, with the escape before it if it has one.
    parts = re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL)
    regex = "".join(_WILDCARDS.get(part, re.escape(part[-1])) for part in parts)
    return rf"(?s)\A{regex}\Z"
