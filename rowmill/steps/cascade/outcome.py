"""What came of a cascade. It is a section of the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rowmill._util.humanize import count, percent
from rowmill.steps.cascade.calibration import NO_LABEL
from rowmill.steps.counts import Counts

_SHOWN_LABELS = 5


@dataclass(frozen=True)
class LabelAgreement:
    label: str
    rows: int
    """Those of the calibration sample that the main model gave this label."""
    kept: int
    """Those of them that the cascade would give it too."""


@dataclass
class Outcome:
    model: str | None
    revision: str | None
    engine: str
    mode: str
    agreement: float
    confidence: float
    rows: int = 0
    """Those that the main model alone would be asked about."""
    spared: int = 0
    unused: str | None = None
    """Why every row went to the main model."""
    training_rows: int = 0
    calibration_rows: int = 0
    disagreements: int = 0
    labels: list[LabelAgreement] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    """The cheap model's, that this run paid for."""

    def note_cheap_answers(self, counts: Counts) -> None:
        self.prompt_tokens = counts.tokens.prompt
        self.warnings += [f"Of the cheap model: {warning}" for warning in counts.warnings]
        if counts.errors:
            commonest = max(counts.errors.values(), key=lambda error: error.rows)
            self.warnings.append(
                f"The cheap model failed {count(sum(error.rows for error in counts.errors.values()), 'row')}, "
                f"which went to the main model. One is {commonest.first}: {commonest.message}"
            )

    def note_labels(self, choices: Sequence[str], main_labels: NDArray[np.int64], disagrees: NDArray[np.bool_]) -> None:
        """The bound is over all rows, so a rare label can lose all of its own within it."""
        self.disagreements = int(disagrees.sum())
        for position, label in enumerate(choices):
            has_it = main_labels == position
            self.labels.append(LabelAgreement(label, int(has_it.sum()), int((has_it & ~disagrees).sum())))
        badly = [one for one in self.labels if one.rows - one.kept > 2 * (1 - self.agreement) * one.rows]
        if badly:
            badly.sort(key=lambda one: one.kept / one.rows)
            shown = _listed([f"{one.label} ({one.kept:,} of {one.rows:,})" for one in badly])
            self.warnings.append(
                f"The {percent(self.agreement)} is over all rows, and the cascade keeps far less of the main model's "
                f"{shown} in the sample. If that matters, raise cascade.agreement, or remove cascade."
            )
        if failed := int((main_labels == NO_LABEL).sum()):
            self.warnings.append(
                f"The main model failed {count(failed, 'row')} of the calibration sample. Any cheap label for those "
                "counts as a disagreement, so fewer rows are spared."
            )
        if unseen := [one.label for one in self.labels if not one.rows]:
            self.warnings.append(
                f"The main model gave no row of the calibration sample the label {_listed(unseen)}, "
                "so the cascade may miss any such row."
            )


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN_LABELS} more" if len(items) > _SHOWN_LABELS else ""
    return ", ".join(items[:_SHOWN_LABELS]) + more
