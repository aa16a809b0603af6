"""Confidence intervals of rates and means per impression, from totals per cohort of users."""

from collections.abc import Sequence
from math import sqrt

from ctxrec.formulas import compute_wilson_interval
from ctxrec_service.experiments.impressions import COHORT_COUNT
from ctxrec_service.experiments.schemas import Rate

# Two-sided 95% critical values: normal, and Student's t with COHORT_COUNT - 1 degrees of freedom.
Z_CRITICAL = 1.96
T_CRITICAL = 2.131


def estimate_mean(totals: Sequence[float], impressions: Sequence[int]) -> Rate:
    """Returns the mean per impression with its 95% t interval, from totals per cohort."""
    mean, variance = _estimate_ratio(totals, impressions)
    margin = Z_CRITICAL * sqrt(variance)
    low = max(mean - margin, 0) if min(totals) >= 0 else mean - margin
    return Rate(rate=mean, low=low, high=mean + margin)


def _estimate_ratio(totals: Sequence[float], impressions: Sequence[int]) -> tuple[float, float]:
    """Returns the mean per impression, and its cluster-robust variance for use with Z_CRITICAL."""
    impression_count = sum(impressions)
    mean = sum(totals) / impression_count
    squared_residuals = sum(
        (total - mean * size) ** 2 for total, size in zip(totals, impressions, strict=True)
    )
    small_sample_correction = COHORT_COUNT / (COHORT_COUNT - 1) * (T_CRITICAL / Z_CRITICAL) ** 2
    return mean, squared_residuals / impression_count**2 * small_sample_correction


def estimate_rate(successes: Sequence[int], impressions: Sequence[int]) -> Rate:
    """Returns the rate with its 95% Wilson interval, from counts per cohort.

    One user's impressions are not independent trials, so the sample size is reduced to the
    effective one implied by the cluster-robust variance between cohorts.
    """
    total = sum(impressions)
    rate, variance = _estimate_ratio(successes, impressions)
    effective_size = min(total, rate * (1 - rate) / variance) if variance else total
    low, high = compute_wilson_interval(rate, effective_size, Z_CRITICAL)
    return Rate(rate=rate, low=low, high=high)
