"""SQL's LIKE expectations, which Great Expectations runs only in a database, as their regular-expression twins."""

import re
from typing import Any

from great_expectations.expectations import registry

EXPECTATIONS = tuple(
    f"expect_column_values_to_{negation}match_like_pattern{many}" for negation in ("", "not_") for many in ("", "_list")
)


def as_regex(expectation: Any) -> Any:
    twin = registry.get_expectation_impl(expectation.expectation_type.replace("like_pattern", "regex"))
    kwargs = {key: getattr(expectation, key) for key in ("column", "mostly", "severity")}
    escape = getattr(expectation, "escape", None)
    if hasattr(expectation, "like_pattern"):
        return twin(**kwargs, regex=_regex(expectation.like_pattern, escape))
    if "match_on" in twin.__fields__:
        kwargs["match_on"] = expectation.match_on
    return twin(**kwargs, regex_list=[_regex(pattern, escape) for pattern in expectation.like_pattern_list])


def _regex(pattern: str, escape: str | None) -> str:
    parts = re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL)
    return r"(?s)\A" + "".join({"%": ".*", "_": "."}.get(part, re.escape(part[-1])) for part in parts) + r"\Z"
