"""Whether an item tends to start or to continue a session, matched with what the query does."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    QueryBatch,
    count_candidates,
)
from ctxrec.algorithms.auto.history_weights import NEWEST_AGE, HistoryWeights
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.aggregates import SAMPLE_EVENTS
from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import Array, Float32Array, Float64Array, Int32Array
from ctxrec.kernels.jit import kernel
from ctxrec.ranking.request import Reason

# An item's mean is shrunk towards the log's by this many pseudo-events.
_SHRINKAGE = 3
# Intervals are clipped to these quantiles, so that an unusual one cannot dominate a ranking.
_QUANTILES = 0.05, 0.95


@dataclass(frozen=True, eq=False)
class SessionPosition(FeatureGroup):
    """An event's interval is log(1 + seconds since its user's previous event)."""

    intervals: Float32Array
    """(items,): the mean interval of the item's events, minus `mean_interval`."""
    mean_interval: float
    min_interval: float
    max_interval: float

    key = "session_position"
    query_feature_names = ("session.query_interval", "session.is_tied")

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        sample = _compute_intervals(inputs.log.gather(SAMPLE_EVENTS))[1]
        low, high = np.quantile(sample, _QUANTILES).tolist() if len(sample) else (0.0, 0.0)
        counts, sums = inputs.log.partitions.sum(_sum_intervals, low, high)
        mean = float(sums.sum() / max(counts.sum(), 1))
        intervals = (sums - mean * counts) / (counts + _SHRINKAGE)
        return cls(intervals.astype(np.float32), mean, low, high)

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [Feature("session.interval", "habit"), Feature("session.interval_match", "habit")]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        bounds = self.min_interval, self.max_interval
        _compute_features(
            self.intervals, self.mean_interval, bounds, batch.history, candidates, output
        )

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        reason = Reason(kind="popularity", contribution=0)
        return Attribution(reasons=[(reason, attributions.sum(axis=0))])


def _compute_intervals(interactions: Interactions) -> tuple[Int32Array, Float32Array]:
    """Returns the item and the interval of each event that is not its user's first."""
    has_previous = np.ones(len(interactions) + 1, np.bool_)
    has_previous[interactions.indptr] = False
    mask = has_previous[1:-1]
    return interactions.item[1:][mask], np.log1p(np.diff(interactions.time)[mask], dtype=np.float32)


def _sum_intervals(part: Interactions, low: float, high: float) -> tuple[Array, Array]:
    item, intervals = _compute_intervals(part)
    sums = np.bincount(item, intervals.clip(low, high), part.item_count)
    return np.bincount(item, None, part.item_count), sums


@kernel
def _compute_features(
    intervals: Float32Array,
    mean_interval: float,
    bounds: tuple[float, float],
    history: HistoryWeights,
    candidates: Int32Array,
    output: FeatureOutput,
) -> None:
    """`intervals` is (items,) and `candidates` (queries, candidates)."""
    for query in range(len(candidates)):
        query_interval = 0.0
        if history.indptr[query] < history.indptr[query + 1]:
            seconds = history.values[history.indptr[query], NEWEST_AGE]
            query_interval = min(max(np.log1p(seconds), bounds[0]), bounds[1]) - mean_interval
            output.query_features[query, output.query_offset] = query_interval
            output.query_features[query, output.query_offset + 1] = seconds == 0
        features = output.features[query, output.offset :]
        for index in range(count_candidates(candidates, query)):
            if candidates[query, index] < len(intervals):
                features[0, index] = intervals[candidates[query, index]]
                features[1, index] = features[0, index] * query_interval
