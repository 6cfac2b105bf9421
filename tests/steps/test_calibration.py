"""The cascade's guarantee, replayed on made-up labels whose true agreement is known."""

import numpy as np
import pytest
from scipy.stats import binom

from rowmill.job.settings import CascadeSettings
from rowmill.steps.cascade.calibration import NO_LABEL, Guesses, allowed_disagreements, calibrate, sample_sizes

ROWS, REPLAYS = 20_000, 2000


def made_up(kind, random):
    """The main model's labels, and a cheap model's guesses."""
    scores = random.normal(size=(ROWS, 4))
    noise = {"good": 0.2, "poor": 1.0, "useless": 1000, "sure when wrong": 0.2, "ties": 0.5}[kind]
    seen = (scores + noise * random.normal(size=scores.shape)) / max(1, noise)
    chances = np.exp(3 * seen) / np.exp(3 * seen).sum(axis=1, keepdims=True)
    labels, doubts = Guesses.of(chances)
    if kind == "sure when wrong":
        doubts = 1 - doubts
    return scores.argmax(axis=1), Guesses(labels, doubts.round(1) if kind == "ties" else doubts)


def replay(kind, settings):
    """The share of all rows that agree, and the share spared, for each of many samples."""
    random = np.random.default_rng(13)
    main, cheap = made_up(kind, random)
    size = sample_sizes(ROWS, 4, settings, trains=False).calibration
    allowed = allowed_disagreements(size, ROWS, ROWS, settings)
    results = []
    for _ in range(REPLAYS):
        rows = random.choice(ROWS, size, replace=False)
        found = calibrate(Guesses(cheap.labels[rows], cheap.doubts[rows]), main[rows], allowed, settings.agreement)
        is_spared = cheap.doubts < found.limit
        is_spared[rows] = False
        results.append((1 - (is_spared & (cheap.labels != main)).mean(), is_spared.mean()))
    return np.array(results).T


@pytest.mark.parametrize("kind", ["good", "poor", "useless", "sure when wrong", "ties"])
@pytest.mark.parametrize(("agreement", "confidence"), [(0.95, 0.95), (0.9, 0.95), (0.99, 0.99), (0.9, 0.8)])
def test_the_target_is_missed_no_more_often_than_the_confidence_allows(kind, agreement, confidence):
    agreements, _ = replay(kind, CascadeSettings(agreement, confidence))
    assert (agreements < agreement).mean() <= 1 - confidence


def test_it_keeps_the_promise_by_sparing_rows_and_not_by_refusing_to():
    settings = CascadeSettings(0.95, 0.95)
    good, poor, useless = (replay(kind, settings)[1] for kind in ("good", "poor", "useless"))
    assert good.min() > 0.6
    assert 0.1 < np.median(poor) < 0.4
    assert useless.max() == 0


@pytest.mark.parametrize(("sample", "allowed"), [(300, 8), (600, 20), (1000, 38), (10, -1)])
def test_on_many_rows_the_allowance_is_the_binomial_bound(sample, allowed):
    assert allowed_disagreements(sample, 10**7, 10**7, CascadeSettings(0.95, 0.95)) == allowed
    assert binom.cdf(allowed, sample, 0.05) <= 0.05 < binom.cdf(allowed + 1, sample, 0.05)


def test_a_row_that_the_main_model_failed_counts_as_a_disagreement():
    guesses = Guesses(np.arange(100) % 2, np.arange(100) / 1000)
    main = np.where(np.arange(100) == 50, NO_LABEL, guesses.labels)
    assert calibrate(guesses, main, 0, 0.95).limit == 0.05


@pytest.mark.parametrize(
    ("requests", "agreement", "size"),
    [
        (5999, 0.95, 300),
        (6000, 0.95, 600),
        (14_999, 0.9, 300),
        (30_000, 0.95, 1200),
        (10**8, 0.9, 4800),
        (10, 0.99, 1500),
    ],
)
def test_a_sample_grows_with_the_input_and_sooner_for_a_strict_target(requests, agreement, size):
    assert sample_sizes(requests, 4, CascadeSettings(agreement, 0.95), trains=True).calibration == size
