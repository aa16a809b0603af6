"""Features by event type: each item's conversion rates, and the user's own events on it."""

from dataclasses import dataclass
from functools import cached_property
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
    set_positions,
)
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.event_types import normalize_event_type
from ctxrec.data.events import Events
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    pad_array,
)
from ctxrec.kernels.jit import kernel
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.ranking.request import Reason

# A rate is shrunk towards the log's by this many expected events of its type.
_PRIOR_EVENTS = 0.3


@dataclass(frozen=True, eq=False)
class EventTypeFeatures(FeatureGroup):
    """Has no features in a log with one event type."""

    totals: Float64Array
    """(items, types + 2): event counts by `stats.event_types`, target weight, and all events."""

    key = "event_types"
    is_sparse = True

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        empty = cls(np.empty((0, len(inputs.stats.event_types) + 2)))
        return empty.partial_fit(inputs.log, inputs.stats)

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        if not stats.event_types:
            return []
        return [
            *(Feature(f"event_type.item_rate.{name}", "approval") for name in stats.event_types),
            Feature("event_type.target_rate", "approval", 3),
            *(Feature(f"event_type.user_count.{name}", "approval") for name in stats.event_types),
        ]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        if batch.stats.event_types:
            histories = batch.histories
            _compute_event_type_features(
                self._log_rate_ratios,
                histories.indptr,
                histories.item,
                _get_columns(histories.queries.events, histories.row, batch.stats),
                candidates,
                get_scratch_buffer("positions", batch.item_count, np.int32),
                output,
            )

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        rates, user_counts = np.split(attributions, [len(stats.event_types) + 1])
        return Attribution(
            (query.history_items[:, None] == query.items) * user_counts.sum(axis=0),
            [(Reason(kind="popularity", contribution=0), rates.sum(axis=0))],
        )

    def partial_fit(self, interactions: Log, stats: NormalizationStats) -> Self:
        if not stats.event_types:
            return self
        totals = interactions.partitions.sum(_sum_by_type, stats)
        return type(self)(pad_array(self.totals, interactions.item_count) + totals)

    @cached_property
    def _log_rate_ratios(self) -> Float32Array:
        """(items, types + 1): the log of actual over expected totals, given the item's events."""
        totals, event_counts = self.totals[:, :-1], self.totals[:, -1:]
        expected = event_counts * totals.sum(axis=0) / max(event_counts.sum(), 1)
        ratios: Float64Array = (totals + _PRIOR_EVENTS) / (expected + _PRIOR_EVENTS)
        return np.log(ratios).astype(np.float32)


def _sum_by_type(part: Interactions, stats: NormalizationStats) -> Array:
    columns = _get_columns(part, slice(None), stats)
    weights = [
        *(columns == column for column in range(len(stats.event_types))),
        stats.compute_target_weights(part),
        None,
    ]
    return np.column_stack([np.bincount(part.item, weight, part.item_count) for weight in weights])


def _get_columns(events: Events, rows: Array | slice, stats: NormalizationStats) -> Int32Array:
    """Returns the index of each row's type in `stats.event_types`, or -1."""
    index = {name: column for column, name in enumerate(stats.event_types)}
    columns = [index.get(normalize_event_type(name), -1) for name in events.event_types]
    return events.map_event_types(np.array(columns, np.int32), rows)


@kernel
def _compute_event_type_features(
    log_rate_ratios: Float32Array,
    indptr: Int64Array,
    history_items: Int32Array,
    history_columns: Int32Array,
    candidates: Int32Array,
    positions: Int32Array,
    output: FeatureOutput,
) -> None:
    """Query q's events are `indptr[q]:indptr[q + 1]` of `history_items` and `history_columns`."""
    rate_count = log_rate_ratios.shape[1]
    for query in range(len(candidates)):
        items = candidates[query, : count_candidates(candidates, query)]
        features = output.features[query, output.offset :]
        set_positions(positions, items, True)
        for entry in range(indptr[query], indptr[query + 1]):
            if positions[history_items[entry]] and history_columns[entry] >= 0:
                row = rate_count + history_columns[entry]
                features[row, positions[history_items[entry]] - 1] += 1
        set_positions(positions, items, False)
        for candidate in range(len(items)):
            for column in range(rate_count):
                features[column, candidate] = log_rate_ratios[items[candidate], column]
            for row in range(rate_count, 2 * rate_count - 1):
                features[row, candidate] = np.sqrt(features[row, candidate])
