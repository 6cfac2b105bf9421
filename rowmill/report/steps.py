"""A manifest's steps and metrics, in the words that the terminal, the page and the Prefect UI share."""

import json
from typing import Any

_COUNTS = {"in": "rows_in", "out": "rows_out", "skipped": "skipped", "failed": "failed", "cached": "cached"}
_IN_A_LINE = ("inferred", "cached", "spared", "skipped", "empty", "failed")
_MOST_CHARACTERS = 300


def steps_table(steps: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """A header and a row for each step, of which the first two cells are words and the rest numbers."""
    columns = _COUNTS | {"inferred": "inferred"}
    columns |= {name: name for name in ("spared", "empty", "unanswered") if any(step[name] for step in steps)}
    rows = [[step["name"], step["kind"], *(f"{step[key]:,}" for key in columns.values())] for step in steps]
    return ["step", "kind", *columns], rows


def steps_shown(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """None for a job of one step, whose counts are the run's."""
    return manifest.get("steps", []) if manifest["job"].get("steps") or manifest["job"].get("where") else []


def step_line(step: dict[str, Any]) -> str:
    others = [f"{step[name]:,} {name}" for name in _IN_A_LINE if step[name]]
    return ", ".join([f"{step['name']}: {step['rows_in']:,} in", f"{step['rows_out']:,} out", *others]) + "."


def metrics_shown(manifest: dict[str, Any]) -> dict[str, str]:
    return {name: _value(value) for name, value in manifest.get("metrics", {}).items()}


def _value(value: Any) -> str:
    if type(value) is float:
        return f"{value:,.2f}" if abs(value) >= 100 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    text = "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
