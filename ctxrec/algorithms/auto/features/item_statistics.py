"""Each item's popularity, age and feedback. These are sums, so they are updated incrementally."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple, Self

import numpy as np

from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    FitPartition,
    QueryBatch,
    compress,
    count_candidates,
    hash_user_ids,
    hash_users,
)
from ctxrec.algorithms.auto.history_weights import LONG_TERM, RECENT, HistoryWeights
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.aggregates import get_mean_weight
from ctxrec.data.clock import Clock
from ctxrec.data.interactions import Interactions
from ctxrec.data.times import HOUR
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    pad_array,
)
from ctxrec.kernels.jit import kernel, u32
from ctxrec.kernels.sorting import count_codes
from ctxrec.kernels.sparse import find_last_entries
from ctxrec.ranking.request import Reason

HALF_LIVES = np.array([10, 1 / 15, 1 / 100, 1 / 1_000, 1 / 10_000])
"""Of popularity, as fractions of the log's time span."""

# The columns of `ItemFeatures.values`.
_ITEM_FEATURES = [
    Feature("item.popularity_0", "popularity", 0.3),
    Feature("item.popularity_1", "trend", 0.1),
    Feature("item.popularity_2", "trend", 0.05),
    Feature("item.popularity_3", "trend"),
    Feature("item.popularity_4", "trend"),
    Feature("item.events_per_user", "popularity"),
    Feature("item.feedback", "approval"),
    Feature("item.history_position", "popularity"),
    Feature("item.idle_time", "trend"),
    Feature("item.age", "trend"),
]
_ITEM_FEATURE_COUNT, _NAMES = len(_ITEM_FEATURES), [feature.name for feature in _ITEM_FEATURES]
# These are also compared with their mean over the history.
_COMPARED_NAMES = "item.popularity_0", "item.feedback", "item.history_position", "item.age"
_COMPARED = np.array([_NAMES.index(name) for name in _COMPARED_NAMES])
_BEFORE_FIRST_EVENT, _TIME_ZSCORE = (_ITEM_FEATURE_COUNT + len(_COMPARED) + row for row in (0, 1))
_UNKNOWN_RATIO, _STALENESS, _FIRST_MEAN = range(3)

# An item's means are shrunk towards 0 by this many pseudo-events.
_SHRINKAGE = 5
_TREND_WEIGHTS = np.array([0.2, 1, 1, 1, 0.3])
_MIN_TREND = 1e-20
# A burst is the user count above both a constant and a multiple of the expected count.
_BURST_MIN_USERS, _BURST_RATIO, _BURST_SCALE = 4, 3, 0.2
# Below _BURST_MIN_USERS, so that one user cannot cause a burst with a high event weight.
_MAX_USER_WEIGHT = 3
# An account with one event is cheap to create. In a burst, only the first few are discounted.
_NEW_USER_WEIGHT, _MAX_NEW_USER_DISCOUNT = 0.2, 12


class ItemFeatures(NamedTuple):
    """The statistics in the form that kernels read."""

    values: Float32Array
    """(items, item features)."""
    times: Float64Array
    """(items, 3): the time of the first event, and the mean and standard deviation of times."""
    trend: Float32Array
    """(items,): a mix of the popularities. Positive for every item that has an event."""
    by_trend: Int32Array
    """The items that have an event, by descending `trend`."""
    now: float
    time_span: float


@dataclass(frozen=True, eq=False)
class ItemStatistics(FeatureGroup):
    """Times are in the clock's model time, unless stated otherwise."""

    decayed_counts: Float64Array
    """(items, HALF_LIVES): the decayed weight of each user's newest event."""
    burst_counts: Float64Array
    """The same for the two shortest half-lives, in wall time up to the newest event."""
    new_user_counts: Float64Array
    """The part of `burst_counts` that is from users with no other item."""
    sums: Float64Array
    """(items, 5): sums of events, users, feedback scores, time and squared time."""
    first_time: Float64Array
    last_time: Float64Array
    history_position: Float64Array
    """The centred mean log position of the item in users' histories."""
    counted_pairs: Int64Array
    """Hashes of the (item, user) pairs that `partial_fit` has counted since the build."""
    established_users: Array
    """The sorted hashes of the users who had two or more items at the build."""
    clock: Clock
    time_span: float

    key = "item_statistics"
    query_feature_names = (
        "history.unknown_ratio",
        "model.staleness",
        *(f"history.mean.{name}" for name in _COMPARED_NAMES),
    )

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        parts = inputs.partitions.collect(cls._fit_partition, inputs.stats, inputs.clock)
        merged = reduce(cls._merge, parts)
        event_counts, position_sums = merged.sums[:, 0], merged.history_position
        mean_position = position_sums.sum() / max(event_counts.sum(), 1)
        return replace(
            merged,
            history_position=(position_sums - mean_position * event_counts)
            / (event_counts + _SHRINKAGE),
            established_users=np.unique(merged.established_users),
        )

    @classmethod
    def _fit_partition(cls, part: FitPartition, stats: NormalizationStats, clock: Clock) -> Self:
        """In the result, `history_position` is a sum, and `established_users` is unsorted."""
        interactions, indptr = part.interactions, part.interactions.indptr
        position = np.arange(len(interactions)) - np.repeat(indptr[:-1], np.diff(indptr))
        log_position = np.log1p(position, dtype=np.float32)
        rows, item_counts = _find_last_row_per_item(interactions)
        established_users = hash_user_ids(interactions, np.flatnonzero(item_counts > 1))
        empty = cls(
            decayed_counts=np.empty((0, len(HALF_LIVES))),
            burst_counts=np.empty((0, 2)),
            new_user_counts=np.empty((0, 2)),
            sums=np.empty((0, 5)),
            first_time=np.empty(0),
            last_time=np.empty(0),
            history_position=np.bincount(interactions.item, log_position, interactions.item_count),
            counted_pairs=np.empty(0, np.int64),
            established_users=established_users.astype(np.uint32),
            clock=clock,
            time_span=stats.time_span,
        )
        return empty._add_events(part, rows, np.repeat(item_counts == 1, item_counts), stats, clock)

    def _merge(self, other: Self) -> Self:
        additive = "decayed_counts", "burst_counts", "new_user_counts", "sums", "history_position"
        return replace(
            self,
            **{name: getattr(self, name) + getattr(other, name) for name in additive},
            first_time=np.minimum(self.first_time, other.first_time),
            last_time=np.maximum(self.last_time, other.last_time),
            established_users=np.append(self.established_users, other.established_users),
        )

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [
            *_ITEM_FEATURES,
            *(Feature(f"{name}.history_distance", "taste") for name in _COMPARED_NAMES),
            Feature("item.before_first_event", "trend"),
            Feature("item.time_zscore", "trend"),
        ]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        _compute_item_features(self.item_features, batch.history, batch.at, candidates, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        rating = attributions[_NAMES.index("item.feedback")] * bool(stats.rating_std)
        return Attribution(
            reasons=[
                (Reason(kind="rating", contribution=0), rating),
                (Reason(kind="popularity", contribution=0), attributions.sum(axis=0) - rating),
            ]
        )

    def partial_fit(self, interactions: Interactions, stats: NormalizationStats) -> Self:
        """Counts a user once per item over all calls, so that one user cannot start a trend."""
        rows, item_counts = _find_last_row_per_item(interactions)
        is_new = np.repeat(item_counts == 1, item_counts)
        users = hash_users(interactions, rows)
        pairs = interactions.item[rows].astype(np.int64) << 32 | users
        is_new &= ~_contains(self.established_users, users.astype(np.uint32))
        is_new &= ~np.isin(users, self.counted_pairs & 0xFFFFFFFF)
        mask = ~_contains(self.counted_pairs, pairs)
        timeline = self.clock.advance(interactions)
        part = FitPartition.create(interactions, timeline, get_mean_weight(interactions))
        updated = self._add_events(part, rows[mask], is_new[mask], stats, timeline.clock)
        return replace(updated, counted_pairs=np.union1d(self.counted_pairs, pairs))

    def _add_events(
        self,
        part: FitPartition,
        rows: Int32Array,
        is_new: BoolArray,
        stats: NormalizationStats,
        clock: Clock,
    ) -> Self:
        """`rows` are the events that count as a further user of their item.

        `is_new` marks those whose user has no other item.
        """
        interactions, model_times, weights = part
        item_count, half_lives = interactions.item_count, HALF_LIVES * self.time_span
        item, time = interactions.item[rows], model_times[rows]
        weight = np.minimum(weights[rows] ** 2, _MAX_USER_WEIGHT)

        def add_decayed(
            counts: Float64Array,
            weight: Array,
            elapsed: float,
            ages: Float64Array,
            half_lives: Float64Array,
        ) -> Float64Array:
            counts = pad_array(counts, item_count) * np.exp2(-max(elapsed, 0) / half_lives)
            for column, half_life in enumerate(half_lives):
                recent = np.flatnonzero(ages < 40 * half_life)
                decay = np.exp2(-np.maximum(ages[recent], 0) / half_life)
                counts[:, column] += np.bincount(item[recent], weight[recent] * decay, item_count)
            return counts

        feedback_scores = stats.compute_feedback_scores(interactions)
        sums = [
            count_codes(interactions.item, item_count),
            count_codes(item, item_count),
            np.bincount(interactions.item[: len(feedback_scores)], feedback_scores, item_count),
            np.bincount(item, time, item_count),
            np.bincount(item, time**2, item_count),
        ]
        first_time = pad_array(self.first_time, item_count, np.inf).copy()
        last_time = pad_array(self.last_time, item_count).copy()
        np.minimum.at(first_time, interactions.item, model_times)
        np.maximum.at(last_time, item, time)
        elapsed = clock.newest_timestamp - self.clock.newest_timestamp
        burst_decay = elapsed, clock.newest_timestamp - interactions.time[rows], half_lives[-2:]
        return replace(
            self,
            decayed_counts=add_decayed(
                self.decayed_counts,
                np.where(is_new, _NEW_USER_WEIGHT * weight, weight),
                clock.time - self.clock.time,
                clock.time - time,
                half_lives,
            ),
            burst_counts=add_decayed(self.burst_counts, weight, *burst_decay),
            new_user_counts=add_decayed(self.new_user_counts, weight * is_new, *burst_decay),
            sums=pad_array(self.sums, item_count) + np.column_stack(sums),
            first_time=first_time,
            last_time=last_time,
            history_position=pad_array(self.history_position, item_count),
            clock=clock,
        )

    def load(self) -> object:
        return self.item_features

    @cached_property
    def burst_scores(self) -> Float64Array:
        """(items + 1,): the minimum score of each item that is suddenly popular; 0 for NO_ITEM.

        A reranker that was trained on a log without bursts would rank such items low.
        """
        discount = np.minimum((1 - _NEW_USER_WEIGHT) * self.new_user_counts, _MAX_NEW_USER_DISCOUNT)
        user_counts, counts = self.sums[:, 1:2], self.burst_counts - discount
        total = counts.sum(axis=0)
        # A slow trickle after a gap is measured against the usual traffic, not against itself.
        total[0] = max(total[0], self.decayed_counts[:, -2].sum())
        # The prior keeps a log with no earlier events from making every item a burst.
        prior = _SHRINKAGE * user_counts / max(user_counts.sum(), 1)
        earlier_counts = np.maximum(user_counts - counts, 0) + prior
        expected = total * earlier_counts / np.maximum(earlier_counts.sum(axis=0), 1)
        excess = counts - _BURST_RATIO * expected - _BURST_MIN_USERS
        return np.append(_BURST_SCALE * (excess / (total + 10)).max(axis=1, initial=0), 0)

    def compute_burst_decay(self, at: Float64Array) -> Float64Array:
        """Returns the factor on `burst_scores` at each wall time in `at`."""
        seconds = np.abs(at - self.clock.newest_timestamp)
        decay: Float64Array = np.exp2(seconds / -max(HALF_LIVES[-2] * self.time_span, HOUR))
        return decay

    @cached_property
    def item_features(self) -> ItemFeatures:
        event_counts, user_counts, feedback_sums, time_sums, squared_time_sums = self.sums.T
        now, counts = self.clock.time, self.decayed_counts
        first_time = np.minimum(self.first_time, now)
        values = [
            *np.log(counts + 0.1).T,
            np.log((event_counts + _SHRINKAGE) / (user_counts + _SHRINKAGE)),
            feedback_sums / (event_counts + _SHRINKAGE),
            self.history_position,
            *(
                np.log(np.minimum((now - time) / self.time_span, 2) + 1e-4)
                for time in (self.last_time, first_time)
            ),
        ]
        mean = time_sums / np.maximum(user_counts, 1)
        squares = np.maximum(squared_time_sums - time_sums * mean, 0) + (self.time_span / 10) ** 2
        trend = (counts / (counts.sum(axis=0) + 20) * _TREND_WEIGHTS).sum(axis=1)
        trend[event_counts > 0] = trend[event_counts > 0].clip(_MIN_TREND)
        by_trend = np.lexsort((-trend, event_counts == 0))[: np.count_nonzero(event_counts)]
        return ItemFeatures(
            np.column_stack(values).astype(np.float32),
            np.column_stack([first_time, mean, np.sqrt(squares / (user_counts + 1))]),
            trend.astype(np.float32),
            by_trend.astype(np.int32),
            float(now),
            float(self.time_span),
        )


def _find_last_row_per_item(interactions: Interactions) -> tuple[Int32Array, Int64Array]:
    """Returns the row of each user's newest event on each item, and each user's item count."""
    indptr, rows = find_last_entries(
        interactions.indptr, interactions.item, interactions.item_count
    )
    return rows, np.diff(indptr)


def _contains(sorted_values: Array, values: Array) -> BoolArray:
    """`np.isin`, in time proportional to `values`."""
    starts = np.searchsorted(sorted_values, values)
    mask: BoolArray = starts < np.searchsorted(sorted_values, values, "right")
    return mask


@kernel
def _compute_item_features(
    item_features: ItemFeatures,
    history: HistoryWeights,
    at: Float64Array,
    candidates: Int32Array,
    output: FeatureOutput,
) -> None:
    """`at` is (queries,) and `candidates` (queries, candidates)."""
    values, times, now = item_features.values, item_features.times, item_features.now
    sums = np.empty(len(_COMPARED))
    for query in range(len(candidates)):
        items = candidates[query, : count_candidates(candidates, query)]
        features = output.features[query, output.offset :]
        query_features, total_weight = output.query_features[query, output.query_offset :], 0.0
        sums.fill(0)
        for entry in range(history.indptr[query], history.indptr[query + 1]):
            item, weights = history.item[entry], history.values[entry]
            if item < len(values) and item_features.trend[item] > 0:
                total_weight += weights[LONG_TERM]
                for index in range(len(_COMPARED)):
                    sums[index] += weights[LONG_TERM] * values[item, _COMPARED[index]]
            else:
                query_features[_UNKNOWN_RATIO] += weights[RECENT]
        for index in range(len(_COMPARED)):
            query_features[_FIRST_MEAN + index] = sums[index] / total_weight if total_weight else 0
        staleness = abs(at[query] - now) / item_features.time_span
        query_features[_STALENESS] = np.log1p(staleness * 10_000)
        for candidate in range(len(items)):
            item = u32(items[candidate])
            for column in range(_ITEM_FEATURE_COUNT):
                features[column, candidate] = values[item, column]
            if total_weight:
                for index in range(len(_COMPARED)):
                    distance = values[item, _COMPARED[index]] - query_features[_FIRST_MEAN + index]
                    features[_ITEM_FEATURE_COUNT + index, candidate] = abs(distance)
            features[_BEFORE_FIRST_EVENT, candidate] = at[query] < times[item, 0]
            zscore = abs(min(at[query], now) - times[item, 1]) / times[item, 2]
            features[_TIME_ZSCORE, candidate] = zscore * zscore
        # In a loop of its own, which vectorizes.
        squared_zscores = features[_TIME_ZSCORE]
        for candidate in range(len(items)):
            squared_zscores[candidate] = compress(squared_zscores[candidate])
