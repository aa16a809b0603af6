"""Features of the history itself: of the query, and of candidates that are in it."""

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
    Signal,
    compress,
    count_candidates,
    set_positions,
)
from ctxrec.algorithms.auto.history_weights import (
    EVENT_COUNT,
    NEWEST_AGE,
    OLDEST_AGE,
    SUMMARY_COLUMNS,
    WEIGHTING_COUNT,
    WEIGHTINGS,
    HistoryWeights,
)
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.times import HOUR
from ctxrec.kernels.arrays import Float64Array, Int32Array
from ctxrec.kernels.jit import kernel
from ctxrec.kernels.parallel import get_scratch_buffer

_COUNT, _RECENCY, _INTERVAL_RATIO = range(WEIGHTING_COUNT, WEIGHTING_COUNT + 3)
_SIGNALS: dict[str, Signal] = {"periodic": "habit", "feedback": "approval"}


@dataclass(frozen=True, eq=False)
class HistoryFeatures(FeatureGroup):
    key = "history"
    query_feature_names = tuple(f"history.{name}" for name in SUMMARY_COLUMNS)
    is_sparse = True

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        return cls()

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [
            Feature(f"repeat.{name}", _SIGNALS.get(name, "repeats"), 6 * (name == "long_term"))
            for name in (*WEIGHTINGS, "count", "recency", "interval_ratio")
        ]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        positions = get_scratch_buffer("positions", batch.item_count, np.int32)
        _compute_history_features(batch.history, candidates, positions, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        return Attribution((query.history_items[:, None] == query.items) * attributions.sum(axis=0))


@kernel
def _compute_history_features(
    history: HistoryWeights, candidates: Int32Array, positions: Int32Array, output: FeatureOutput
) -> None:
    """`candidates` is (queries, candidates), and `positions` (items,) a scratch buffer."""
    for query in range(len(candidates)):
        items = candidates[query, : count_candidates(candidates, query)]
        features = output.features[query, output.offset :]
        for column, value in enumerate(history.summary[query]):
            output.query_features[query, output.query_offset + column] = value
        set_positions(positions, items, True)
        for entry in range(history.indptr[query], history.indptr[query + 1]):
            values, index = history.values[entry], positions[history.item[entry]] - 1
            if index >= 0:
                for weighting in range(WEIGHTING_COUNT):
                    features[weighting, index] = compress(100 * values[weighting])
                count, age = values[EVENT_COUNT], values[NEWEST_AGE]
                features[_COUNT, index] = np.log1p(count)
                features[_RECENCY, index] = np.log(2 + age / HOUR)
                if count > 1:
                    mean_interval = (values[OLDEST_AGE] - age) / (count - 1)
                    features[_INTERVAL_RATIO, index] = np.log((HOUR + age) / (HOUR + mean_interval))
        set_positions(positions, items, False)
