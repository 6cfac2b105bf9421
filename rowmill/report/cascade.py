"""A manifest's cascades, in the words that the terminal, the page and the Prefect UI share."""

from dataclasses import dataclass
from typing import Any

from rowmill._util.humanize import count, percent


@dataclass(frozen=True)
class CascadeShown:
    column: str
    outcome: dict[str, Any]

    @property
    def spared(self) -> str:
        outcome = self.outcome
        if outcome["unused"]:
            return f"Every row went to the main model: {outcome['unused']}."
        share = outcome["spared"] / outcome["rows"]
        by = outcome["model"] or "the cheap model"
        return f"{outcome['spared']:,} of {count(outcome['rows'], 'row')} spared ({share:.0%}), labelled by {by}."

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
    return [CascadeShown(column, outcome) for column, outcome in manifest.get("cascades", {}).items()]
