"""Confidence intervals, compared with reference methods and checked for coverage by simulation."""

import numpy as np
import pytest
from scipy import stats

from ctxrec.evaluation.statistics import ClusteredSample


def simulate_cases(rng, user_count, rate=0.2):
    """Returns each case's user and hit probability.

    Cases are clustered by user, in unequal sizes.
    """
    user = np.repeat(np.arange(user_count), rng.geometric(0.2, user_count))
    return user, rng.beta(1, 1 / rate - 1, user_count)[user]


def sample_hits(rng, probability):
    return (rng.random(len(probability)) < probability).astype(float)


def compute_bootstrap_interval(rng, user, values):
    sums, counts = np.bincount(user, values), np.bincount(user)
    draws = [rng.integers(len(sums), size=len(sums)) for _ in range(4_000)]
    return np.quantile([sums[draw].sum() / counts[draw].sum() for draw in draws], [0.025, 0.975])


def test_interval_matches_cluster_bootstrap():
    rng = np.random.default_rng(0)
    user, probability = simulate_cases(rng, 2_000)
    treatment, control = sample_hits(rng, probability * 1.1), sample_hits(rng, probability)
    sample = ClusteredSample(user)
    [difference] = sample.estimate_differences([treatment - control])
    for interval, values in [
        (sample.estimate_mean(treatment), treatment),
        (difference, treatment - control),
    ]:
        low, high = compute_bootstrap_interval(rng, user, values)
        assert interval == pytest.approx((values.mean(), low, high), abs=0.04 * (high - low))


@pytest.mark.parametrize("hit_count", [0, 3, 250, 500])
def test_interval_matches_wilson_with_one_case_per_user(hit_count):
    interval = ClusteredSample(np.arange(500)).estimate_mean(
        (np.arange(500) < hit_count).astype(float)
    )
    wilson = stats.binomtest(hit_count, 500).proportion_ci(method="wilson")
    assert interval[1:] == pytest.approx(wilson, abs=2e-4)


@pytest.mark.parametrize("user_count", [30, 400])
def test_intervals_have_95_percent_coverage(user_count):
    rng, is_covered = np.random.default_rng(1), []
    for _ in range(500):
        user, probability = simulate_cases(rng, user_count)
        treatment, control = sample_hits(rng, probability), sample_hits(rng, probability / 2)
        sample = ClusteredSample(user)
        estimate = sample.estimate_mean(treatment)
        [gain] = sample.estimate_differences([treatment - control])
        is_covered.append([estimate.low <= 0.2 <= estimate.high, gain.low <= 0.1 <= gain.high])
    assert np.mean(is_covered, axis=0) == pytest.approx(0.95, abs=0.035)


def test_correction_controls_family_wise_error_rate():
    rng, corrected, uncorrected = np.random.default_rng(2), [], []
    for _ in range(120):
        user, probability = simulate_cases(rng, 200)
        control, sample = sample_hits(rng, probability), ClusteredSample(user)
        paired = [sample_hits(rng, probability) - control for _ in range(15)]
        corrected.append(any(i.low > 0 or i.high < 0 for i in sample.estimate_differences(paired)))
        single_intervals = [sample.estimate_differences([difference])[0] for difference in paired]
        uncorrected.append(any(i.low > 0 or i.high < 0 for i in single_intervals))
    assert np.mean(corrected) < 0.09 < 0.25 < np.mean(uncorrected)


def test_correction_is_sidak_if_independent_and_none_if_identical():
    paired = np.random.default_rng(3).normal(size=(20, 3_000))
    sample = ClusteredSample(np.arange(3_000))

    def get_interval_width(rows):
        first = sample.estimate_differences(rows)[0]
        return first.high - first.low

    sidak = stats.norm.isf((1 - 0.95 ** (1 / 20)) / 2) / stats.norm.isf(0.025)
    actual = get_interval_width(paired) / get_interval_width(paired[:1])
    assert actual == pytest.approx(sidak, rel=0.04)
    actual = get_interval_width([paired[0]] * 20) / get_interval_width(paired[:1])
    assert actual == pytest.approx(1, rel=0.06)


def test_difference_in_few_users_is_not_significant():
    user = np.concatenate([np.zeros(1_000, int), np.arange(1, 1_000)])
    for differing in [user == 0, np.isin(user, [1, 2, 3])]:
        [gain] = ClusteredSample(user).estimate_differences([differing.astype(float)])
        assert gain.low < 0 < gain.value
