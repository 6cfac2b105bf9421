"""The suites that ship with Rowmill. Each takes the job's output column, then the user's parameters."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

Suite = list[dict[str, Any]]
NOT_BLANK = r"\S"


def no_empty_answers(output: str, *, field: str | None = None, max_fraction: float = 0) -> Suite:
    return _one("match_regex", "answers not to be blank", max_fraction, column=_answers(output, field), regex=NOT_BLANK)


def few_truncated_answers(output: str, *, max_fraction: float = 0.05) -> Suite:
    words = "answers to end before sampling.max_tokens"
    return _one("not_be_in_set", words, max_fraction, column=f"{output}_finish_reason[]", value_set=["length"])


def labels_from(output: str, *, values: list[Any], field: str | None = None, max_fraction: float = 0) -> Suite:
    if not isinstance(values, list) or not values:
        raise ValueError("values must list the labels, as in values: [pos, neg].")
    words = f"one of the labels {', '.join(map(str, values))}"
    return _one("be_in_set", words, max_fraction, column=_answers(output, field), value_set=values)


def _answers(output: str, field: str | None) -> str:
    return f"{output}.{field}[]" if field else f"{output}[]"


def _one(verb: str, words: str, max_fraction: float, **kwargs: Any) -> Suite:
    if type(max_fraction) not in (int, float) or not 0 <= max_fraction <= 1:
        raise ValueError("max_fraction must be a number from 0 to 1.")
    # In floating point 1 - 0.07 is not 0.93.
    mostly = float(1 - Decimal(str(max_fraction)))
    allowance = f", but for {100 * max_fraction:g}%" if max_fraction else ""
    kwargs |= {"mostly": mostly, "description": f"expected {words}{allowance}"}
    return [{"type": f"expect_column_values_to_{verb}", "kwargs": kwargs}]


READY: dict[str, Callable[..., Suite]] = {
    suite.__name__: suite for suite in (no_empty_answers, few_truncated_answers, labels_from)
}
