"""How sure the cheap model must be of a row to label it. The guarantee rests on this file, and on uniform samples.

The calibration sample is walked from the row that the cheap model doubts least. If keeping all rows below some doubt
would miss the target, the sample most likely has more disagreements below it than are allowed, and ends the walk.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowmill.job.settings import CascadeSettings

NO_LABEL = -1
_SMALLEST_SAMPLE, _LARGEST_SAMPLE = 300, 4800
_USUAL_SHARE, _LARGEST_SHARE = 0.04, 0.1
_TRAINING_SAMPLES, _TRAINING_ROWS_A_LABEL = 4, 10
# Those that the target allows in a sample. With under the least, the margin for chance takes most of them. With under
# enough, the share spared still depends much on the luck of the draw.
_LEAST_DISAGREEMENTS, _ENOUGH_DISAGREEMENTS = 15, 30
_LEAST_SHARE_KEPT = 0.1


class SampleSizes(NamedTuple):
    training: tuple[int, ...]
    calibration: int

    @property
    def least_requests(self) -> int:
        """With fewer, the samples and the cheap model cost about what they save."""
        return 2 * (sum(self.training) + self.calibration)


def sample_sizes(requests: int, choices: int, settings: CascadeSettings, *, trains: bool) -> SampleSizes:
    """They grow by doubling, so that a growing input keeps most of its samples.

    A strict target takes larger ones. That costs little, since it sends more rows to the main model anyway.
    """

    def size_for(disagreements: int) -> int:
        return math.ceil(round(disagreements / (1 - settings.agreement), 6))

    size = _SMALLEST_SAMPLE
    while size < _LARGEST_SAMPLE:
        share = _LARGEST_SHARE if size < size_for(_ENOUGH_DISAGREEMENTS) else _USUAL_SHARE
        if 2 * size > share * requests:
            break
        size *= 2
    training = (max(size // 3, _TRAINING_ROWS_A_LABEL * choices),) * _TRAINING_SAMPLES
    return SampleSizes(training if trains else (), max(size, size_for(_LEAST_DISAGREEMENTS)))


def allowed_disagreements(sample: int, drawn_from: int, rows: int, settings: CascadeSettings) -> int:
    """The most that the walk may pass, or -1. Of all `rows`, those outside `drawn_from` have the main model's label.

    Sampled rows get that label too. So a walk that passes e misses the target only if, of the first `spare` + e + 1
    rows that disagree, the sample holds e or fewer. With many rows, that is a binomial's tail.
    """
    from scipy.stats import hypergeom

    spare, passed = math.floor(round((1 - settings.agreement) * rows, 6)), np.arange(sample)
    if spare >= drawn_from - sample:
        return sample
    chances = hypergeom.cdf(passed, drawn_from, spare + passed + 1, sample)
    return int(max(passed[chances <= 1 - settings.confidence], default=-1))


class Guesses(NamedTuple):
    """The cheap side's, for some rows."""

    labels: NDArray[np.int64]
    """Positions in `choices`, or NO_LABEL."""
    doubts: NDArray[np.float64]
    """The probability of all other labels, or infinity. Near certainty, 1 - confidence would round to a tie."""

    @classmethod
    def of(cls, probabilities: NDArray[np.float64]) -> "Guesses":
        """A row without an answer is all NaN."""
        is_missing = np.isnan(probabilities).any(axis=1)
        doubts = np.sort(probabilities, axis=1)[:, :-1].sum(axis=1)
        return cls(np.where(is_missing, NO_LABEL, probabilities.argmax(axis=1)), np.where(is_missing, np.inf, doubts))


@dataclass(frozen=True)
class Calibration:
    limit: float
    """A row keeps the cheap label if its doubt is below this. 0 keeps none."""
    disagrees: NDArray[np.bool_]
    """For each row of the sample, whether it would end with another label than the main model's."""
    no_help: str | None = None
    """Why no row keeps it."""


def calibrate(guesses: Guesses, main_labels: NDArray[np.int64], allowed: int, agreement: float) -> Calibration:
    """A row that the main model failed has NO_LABEL, and any cheap label for it counts as a disagreement."""
    is_wrong = guesses.labels != main_labels
    wrong_doubts = np.sort(guesses.doubts[is_wrong])
    if allowed < 0:
        limit = 0.0
    elif allowed < len(wrong_doubts):
        limit = float(wrong_doubts[allowed])
    else:
        limit = math.inf
    is_kept = guesses.doubts < limit
    if no_help := _why_no_help(guesses, main_labels, is_kept, agreement):
        return Calibration(0.0, np.zeros_like(is_kept), no_help)
    return Calibration(limit, is_kept & is_wrong)


def _why_no_help(
    guesses: Guesses, main_labels: NDArray[np.int64], is_kept: NDArray[np.bool_], agreement: float
) -> str | None:
    """Even random labels may take a few rows within the target. That spends the accuracy and saves next to nothing."""
    if (guesses.labels == NO_LABEL).all():
        return "it gave no answer with probabilities for any row of the sample"
    if is_kept.mean() < _LEAST_SHARE_KEPT:
        agreeing = (guesses.labels == main_labels).mean()
        return f"it agrees on {agreeing:.0%} of the sample, and is sure enough of only {is_kept.mean():.0%}"
    right = (guesses.labels == main_labels)[is_kept].mean()
    by_guessing = np.unique(main_labels, return_counts=True)[1].max() / len(main_labels)
    if right < min(agreement, (by_guessing + agreement) / 2):
        return f"where it is surest it agrees on {right:.0%}, and a guess of the commonest label on {by_guessing:.0%}"
    return None
