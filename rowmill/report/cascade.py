"""A manifest's cascades, in the words that the terminal, the page and the Prefect UI share."""

from dataclasses import dataclass
from typing import Any

from rowmill._util.humanize import count, percent


@dataclass(frozen=True)
class CascadeShown:
    column: str
    outcome: dict[str, Any]
    is_partial: bool

    @property
    def spared(self) -> str:
        outcome = self.outcome
        tokens = (
            f" The cheap model read {count(outcome['prompt_tokens'], 'token')}." if outcome["prompt_tokens"] else ""
        )
        if outcome["unused"]:
            result = "No row has a cheap label" if self.is_partial else "Every row went to the main model"
            unasked = "" if outcome["calibration_rows"] else " The cheap model was not asked."
            return f"{result}: {outcome['unused']}.{unasked}{tokens}"
        share = outcome["spared"] / outcome["rows"]
        by = outcome["model"] or "the cheap model"
        return (
            f"{outcome['spared']:,} of {count(outcome['rows'], 'row')} spared ({share:.0%}), labelled by {by}.{tokens}"
        )

    @property
    def bound(self) -> str | None:
        outcome = self.outcome
        if outcome["unused"]:
            return None
        sampled = outcome["calibration_rows"]
        return (
            f"At least {percent(outcome['agreement'])} of rows agree with the main model, at "
            f"{percent(outcome['confidence'])} confidence; {1 - outcome['disagreements'] / sampled:.1%} in a sample "
            f"of {sampled:,}."
        )

    @property
    def labels(self) -> list[tuple[str, str, str]]:
        """Each with its agreement and its rows in the sample, the worst first."""
        labels = sorted(self.outcome["labels"], key=lambda one: one["kept"] / one["rows"] if one["rows"] else 2)
        return [
            (one["label"], f"{one['kept'] / one['rows']:.0%}" if one["rows"] else "unknown", f"{one['rows']:,}")
            for one in labels
        ]


def cascades_shown(manifest: dict[str, Any]) -> list[CascadeShown]:
    cascades = manifest.get("cascades", {}).items()
    return [CascadeShown(column, outcome, manifest["status"] == "partial") for column, outcome in cascades]
