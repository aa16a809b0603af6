"""Item k-NN scores from a sliding window of the newest events, which every update advances."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ctxrec.algorithms.auto.cooccurrences import (
    BASKET,
    FAST_DECAY,
    PCTM,
    PROXIMITY,
    SLOW_DECAY,
    TRANSITION,
    EventSequences,
)
from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    QueryBatch,
    count_candidates,
    hash_users,
)
from ctxrec.algorithms.auto.features.knn_scores import KnnScores
from ctxrec.algorithms.auto.features.similarity import ItemSimilarity
from ctxrec.algorithms.auto.features.sliding_window import HALF_LIVES, NewestEvents, advance_window
from ctxrec.algorithms.auto.history_weights import LAST, LONG_TERM, RECENT, SESSION
from ctxrec.algorithms.auto.neighbour_table import NeighbourTable, build_neighbour_table
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.algorithms.auto.user_item_matrix import compute_relative_weights
from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import Float32Array, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import kernel
from ctxrec.partitions.base import MemoryPartitions

_NEIGHBOURS = 48
_SCORES = KnnScores(
    "recent",
    short_term=[
        *((LAST, similarity) for similarity in (PROXIMITY, TRANSITION, FAST_DECAY)),
        *((RECENT, similarity) for similarity in (SLOW_DECAY, FAST_DECAY, PCTM)),
        (SESSION, BASKET),
        (LONG_TERM, SLOW_DECAY),
    ],
)
IS_RECENTLY_LINKED = _SCORES.names[-1]
_MAIN_SCORE_ROW, _NEW_ITEM_ROW = _SCORES.pairs.index((RECENT, SLOW_DECAY)), len(_SCORES.names)
# Each value holds `default_weight` and `similar_items_weight`.
_FIXED_WEIGHTS: dict[str, tuple[float, float]] = {
    "recent.recent.slow_decay": (1, 0),
    "recent.long_term.slow_decay": (0, 1),
    IS_RECENTLY_LINKED: (3, 0),
}


class EventWindow(NamedTuple):
    """Columns of events in time order."""

    user_hash: Int64Array
    item: Int32Array
    time: Float64Array
    weight: Float32Array


@dataclass(frozen=True, eq=False)
class RecentPairs(FeatureGroup):
    """Only the window is stored. Its table is computed on first use, in under 0.1 s."""

    window: EventWindow
    capacity: int
    item_count: int

    key = "recent_pairs"
    is_sparse = True

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        return cls(_create_window(inputs.newest), inputs.newest.capacity, inputs.log.item_count)

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [
            *(Feature(name, "sequence", *_FIXED_WEIGHTS.get(name, ())) for name in _SCORES.names),
            Feature("recent.new_item", "sequence", 10, is_fixed_if_rare=True),
        ]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        _SCORES.compute(self.table, batch, candidates, output)
        _copy_new_item_scores(batch.groups[ItemSimilarity.key].table.indptr, candidates, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        return _SCORES.attribute(self.table, query, attributions)

    def partial_fit(self, interactions: Interactions, stats: NormalizationStats) -> Self:
        new_events = _create_window(NewestEvents.select(interactions, self.capacity))
        window = advance_window(self.window, new_events, self.capacity)
        return type(self)(window, self.capacity, interactions.item_count)

    def load(self) -> object:
        return self.table

    @cached_property
    def table(self) -> NeighbourTable:
        window = self.window
        rows = np.argsort(window.user_hash, kind="stable")
        starts = np.flatnonzero(np.diff(window.user_hash[rows], prepend=-1))
        # Age is counted in events, so a gap in the log ages nothing.
        age = (1 - (rows + 1) / max(len(rows), 1)).astype(np.float32)
        columns = window.item[rows], window.time[rows], window.weight[rows], age
        sequences = MemoryPartitions(EventSequences(np.append(starts, len(rows)), *columns))
        return build_neighbour_table(sequences, self.item_count, HALF_LIVES, _NEIGHBOURS)


@kernel
def _copy_new_item_scores(
    indptr: Int64Array, candidates: Int32Array, output: FeatureOutput
) -> None:
    """Repeats one score for candidates with no row in the build's table, which has `indptr`."""
    for query in range(len(candidates)):
        features = output.features[query, output.offset :]
        for index in range(count_candidates(candidates, query)):
            item = candidates[query, index]
            if item >= len(indptr) - 1 or indptr[item] == indptr[item + 1]:
                features[_NEW_ITEM_ROW, index] = features[_MAIN_SCORE_ROW, index]


def _create_window(newest: NewestEvents) -> EventWindow:
    interactions, rows, time, mean_weight, _ = newest
    weight = compute_relative_weights(interactions, mean_weight)[rows]
    return EventWindow(hash_users(interactions, rows), interactions.item[rows], time, weight)
