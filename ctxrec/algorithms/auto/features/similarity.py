"""Item k-NN scores from the neighbour table of the whole log."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ctxrec.algorithms.auto.cooccurrences import (
    BASKET,
    COSINE,
    EASE,
    FAST_DECAY,
    LATER,
    PCTM,
    PROXIMITY,
    SLOW_DECAY,
    TIE_ORDER,
    TRANSITION,
    EventSequences,
)
from ctxrec.algorithms.auto.ease import fit_ease
from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    FitPartition,
    QueryBatch,
    Signal,
)
from ctxrec.algorithms.auto.features.knn_scores import KnnScores
from ctxrec.algorithms.auto.history_weights import (
    FEEDBACK,
    LAST,
    LONG_TERM,
    NEWEST,
    PERIODIC,
    RECENT,
    SESSION,
    UNIFORM,
)
from ctxrec.algorithms.auto.neighbour_table import (
    MAX_NEIGHBOURS,
    NeighbourTable,
    build_neighbour_table,
)
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.kernels.arrays import Float64Array, Int32Array
from ctxrec.kernels.cosine import compute_top_k_cosines

SCORES = KnnScores(
    "knn",
    short_term=[
        *((LAST, similarity) for similarity in (PROXIMITY, TRANSITION, FAST_DECAY, BASKET)),
        *((RECENT, similarity) for similarity in (PROXIMITY, TRANSITION, PCTM, COSINE, FAST_DECAY)),
        *((SESSION, similarity) for similarity in (PROXIMITY, PCTM, SLOW_DECAY, BASKET, EASE)),
        *((NEWEST, similarity) for similarity in (TRANSITION, LATER, TIE_ORDER)),
        (RECENT, TIE_ORDER),
        (LAST, LATER),
        (RECENT, LATER),
    ],
    long_term=[
        *((LONG_TERM, similarity) for similarity in (PROXIMITY, SLOW_DECAY, COSINE, EASE)),
        *((UNIFORM, similarity) for similarity in (PROXIMITY, COSINE, EASE)),
        (PERIODIC, PROXIMITY),
        (FEEDBACK, COSINE),
    ],
)
SUPPORT, IS_LINKED = SCORES.names[-2:]
# Of SLOW_DECAY and FAST_DECAY, as fractions of the log's time span.
_HALF_LIVES = 1 / 15, 1 / 100
# A very large catalogue gets shorter rows, so that the table stays under half a gigabyte.
_MAX_ENTRIES, _MIN_NEIGHBOURS = 36_000_000, 32
# The fraction of a row's length that COSINE and EASE each propose.
_UNORDERED_FRACTION = 0.6
_SIGNALS: dict[int, Signal] = {
    LONG_TERM: "history",
    UNIFORM: "history",
    PERIODIC: "habit",
    FEEDBACK: "approval",
}
_DEFAULT_SCORES = (RECENT, PROXIMITY), (SESSION, PROXIMITY), (LONG_TERM, COSINE), (UNIFORM, COSINE)
_SIMILAR_ITEMS_WEIGHTS = {(UNIFORM, COSINE): 6, (UNIFORM, PROXIMITY): 4}


@dataclass(frozen=True, eq=False)
class ItemSimilarity(FeatureGroup):
    table: NeighbourTable

    key = "similarity"
    is_sparse = True

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        item_count, matrices = inputs.log.item_count, inputs.matrices
        k = int(np.clip(_MAX_ENTRIES // max(item_count, 1), _MIN_NEIGHBOURS, MAX_NEIGHBOURS))
        unordered_k = int(k * _UNORDERED_FRACTION)
        cosine = compute_top_k_cosines(matrices, item_count, unordered_k, shrink=2)
        ease = fit_ease(matrices, item_count, unordered_k)
        events = inputs.partitions.map(_create_sequences, inputs.clock.time, inputs.stats.time_span)
        return cls(build_neighbour_table(events, item_count, _HALF_LIVES, k, cosine, ease))

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        scores = [
            Feature(
                name,
                _SIGNALS.get(weighting, "sequence"),
                default_weight=2 if (weighting, similarity) in _DEFAULT_SCORES else 0,
                similar_items_weight=_SIMILAR_ITEMS_WEIGHTS.get((weighting, similarity), 0),
            )
            for name, (weighting, similarity) in zip(SCORES.names, SCORES.pairs, strict=False)
        ]
        return [*scores, Feature(SUPPORT, "history"), Feature(IS_LINKED, "history", 10)]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        SCORES.compute(self.table, batch, candidates, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        return SCORES.attribute(self.table, query, attributions)


def _create_sequences(part: FitPartition, now: float, time_span: float) -> EventSequences:
    events, age = part.interactions, (now - part.model_times).astype(np.float32) / time_span
    return EventSequences(events.indptr, events.item, events.time, part.weights, age)
