"""Confidence intervals of means over cases, clustered by user."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack
from scipy.special import stdtrit

from ctxrec.formulas import compute_wilson_interval
from ctxrec.kernels.arrays import Array, Float64Array

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 1_000
_USER_BLOCK_SIZE = 512
# Each byte as eight signs.
_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32) * 2 - 1


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class ClusteredSample:
    """The user of each case. A user's cases are correlated, so users are the sampling unit."""

    def __init__(self, user: Array) -> None:
        _, self.user, counts = np.unique(user, return_inverse=True, return_counts=True)
        self.user_count, self.case_count = len(counts), len(user)
        self._counts = counts.astype(np.float64)
        self._one_case_each = np.array_equal(self.user, np.arange(self.case_count))

    def compute_standard_error(self, values: Float64Array) -> float:
        """Returns the cluster-robust standard error of the mean of `values` (cases,)."""
        residuals = self._sum_by_user(values - values.mean())
        squares = float(np.square(residuals).sum()) * self.user_count / max(self.user_count - 1, 1)
        return math.sqrt(squares) / self.case_count

    def estimate_mean(self, values: Float64Array) -> Interval:
        """Returns the Wilson interval of `values` in [0, 1], at their effective sample size."""
        mean, error = float(values.mean()), self.compute_standard_error(values)
        effective_size = mean * (1 - mean) / error**2 if error > 1e-12 else self.user_count
        return Interval(
            mean,
            *compute_wilson_interval(
                mean, effective_size, self._get_critical_value(SIGNIFICANCE_LEVEL)
            ),
        )

    def estimate_differences(
        self, paired: Iterable[Float64Array], alpha: float = SIGNIFICANCE_LEVEL
    ) -> list[Interval]:
        """Returns simultaneous intervals, at level `alpha`, for the means of paired differences.

        The critical value is a quantile of the maximum t statistic in a wild cluster bootstrap.
        """
        rows = [_to_sparse_row(self._sum_by_user(values)) for values in paired]
        if not rows:
            return []
        sums = vstack(rows, format="csr")
        means = sums.sum(axis=1) / self.case_count
        squares: Float64Array = sums.power(2).sum(axis=1)
        cross, sizes = sums @ self._counts, np.square(self._counts).sum()
        std = np.sqrt(np.maximum(squares - 2 * means * cross + means**2 * sizes, 0))
        critical = self._get_critical_value(alpha)
        if len(rows) > 1:
            totals = _resample_totals(vstack([sums, _to_sparse_row(self._counts)], format="csr"))
            errors = np.abs(totals[:-1] - means[:, None] * totals[-1])
            max_t = (errors / np.where(std > 1e-6, std, np.inf)[:, None]).max(axis=0)
            critical = max(critical, float(np.quantile(max_t, 1 - alpha)))
        # Adds the variance of one more differing user, so that a few who agree are not significant.
        pseudo_user_variance = squares / np.maximum(np.diff(sums.indptr), 1)
        half_widths = critical * np.sqrt(std**2 + pseudo_user_variance) / self.case_count
        return [
            Interval(mean, mean - width, mean + width)
            for mean, width in zip(means.tolist(), half_widths.tolist(), strict=True)
        ]

    def _sum_by_user(self, values: Float64Array) -> Array:
        return values if self._one_case_each else np.bincount(self.user, values)

    def _get_critical_value(self, alpha: float) -> float:
        return float(stdtrit(max(self.user_count - 1, 1), 1 - alpha / 2))


def _to_sparse_row(values: Array) -> csr_array[np.float64]:
    columns = np.flatnonzero(values)
    return csr_array((values[columns], columns, [0, len(columns)]), (1, len(values)))


def _resample_totals(sums: csr_array[np.float64]) -> Array:
    """Returns (rows, resamples): each row's total with a random sign for each user."""
    rng, columns = np.random.default_rng(0), sums.astype(np.float32).tocsc()
    totals = np.zeros((sums.shape[0], RESAMPLE_COUNT))
    for start in range(0, sums.shape[1], _USER_BLOCK_SIZE):
        block = columns[:, start : start + _USER_BLOCK_SIZE]
        draws = rng.integers(256, size=(block.shape[1], RESAMPLE_COUNT // 8), dtype=np.uint8)
        totals += block @ _SIGNS.take(draws, axis=0).reshape(-1, RESAMPLE_COUNT)
    return totals
