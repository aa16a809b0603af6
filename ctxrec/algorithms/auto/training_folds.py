"""Selects the held-out events of a log on which the reranker is trained."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.config import Repeats
from ctxrec.data.aggregates import SAMPLE_EVENTS, find_min_timestamp, find_newest_times
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import Array, BoolArray, Float32Array, Int32Array, Int64Array
from ctxrec.kernels.jit import kernel
from ctxrec.ranking.queries import Queries

_FOLD_FRACTION, _MAX_FOLD_EVENTS = 0.1, 50_000
# (maximum events, folds). Each fold costs a fit of the feature store.
_FOLD_COUNTS = (500_000, 4), (5_000_000, 2), (np.inf, 1)
_MAX_CASES = 40_000
# Limits on one user's cases in a fold, and on the sum of their weights.
_MAX_CASES_PER_USER, _MAX_WEIGHT_PER_USER = 60, 20
_MAX_COLD_START_RATIO = 0.08
# With two-event sessions, holding out every last event would leave no item pairs.
_MAX_LAST_EVENT_FRACTION, _MAX_LAST_EVENTS = 0.15, 8
# Of the users with an event in a time fold, a partitioned log loads up to this many events.
_MAX_RECENT_USER_EVENTS = 8_000_000


class TrainingFold(NamedTuple):
    """Case c predicts row `target[c]` of `interactions` from its user's rows `start[c]:stop[c]`."""

    interactions: Interactions
    """The log, or a part of it that has all the events of the cases' users."""
    target: Int64Array
    start: Int64Array
    stop: Int64Array
    weight: Float32Array
    cut: float
    """Events from this time on are held out. If it is infinite, only the targets are."""
    max_cases: int
    """If there are fewer cases, some of them give two examples."""

    def drop_held_out(self, log: Log) -> Log:
        if np.isfinite(self.cut):
            return log.transform(Interactions.take_until, np.nextafter(self.cut, -np.inf))
        users, ids = self.interactions.get_users(self.target), self.interactions.users.ids
        return log.transform(_drop_events, [ids[user] for user in users], self.target - self.start)

    def create_queries(self, factors: list[str], context_mask: BoolArray) -> Queries:
        """Where `context_mask` is false, a query has only the time factors."""
        interactions = self.interactions
        columns = (interactions.get_factor(name, self.target).to_strings() for name in factors)
        contexts = [
            {
                name: value
                for name, value in zip(factors, row, strict=True)
                if value is not None and (has_context or name in TIME_FACTORS)
            }
            for row, has_context in zip(zip(*columns, strict=True), context_mask, strict=True)
        ]
        at = interactions.time[self.target]
        return Queries(interactions, self.start, self.stop, at, contexts, [None] * len(at))


def split_by_time(log: Log, stats: NormalizationStats, repeats: Repeats) -> list[TrainingFold]:
    """Returns folds at consecutive time cuts, newest first."""
    fold_count = next(count for max_events, count in _FOLD_COUNTS if len(log) <= max_events)
    fold_size = min(int(len(log) * _FOLD_FRACTION), _MAX_FOLD_EVENTS)
    if fold_size == 0:
        return []
    cuts = np.unique(find_newest_times(log, fold_size * fold_count)[fold_size - 1 :: fold_size])
    interactions, folds = log.gather(_MAX_RECENT_USER_EVENTS, since=cuts[0]), []
    time, weights = interactions.time, compute_case_weights(interactions, stats, repeats)
    min_timestamp = find_min_timestamp(log)
    for end, cut in pairwise([np.inf, *cuts[::-1].tolist()]):
        rows = np.flatnonzero((time >= cut) & (time < end) & (weights > 0))
        if len(rows) and cut > min_timestamp:
            case_count = _MAX_CASES // fold_count
            folds.append(_sample_cases(interactions, rows, weights[rows], case_count, cut))
    # No case is sampled from a period in which every event is its user's first.
    return [fold for fold in folds if len(fold.target)]


def split_last(log: Log, stats: NormalizationStats, repeats: Repeats) -> list[TrainingFold]:
    """Returns a fold of users' last events: for a past `at`, and for logs with no time order."""
    interactions = log.gather(SAMPLE_EVENTS)
    weights = compute_case_weights(interactions, stats, repeats)
    indptr, rng = interactions.indptr, np.random.default_rng(0)
    case_count = min(_MAX_CASES * 3 // 4, int(len(interactions) * _MAX_LAST_EVENT_FRACTION))
    rows: Int64Array = np.empty(0, np.int64)
    # A log with few users also gives the events before the last, from long histories only.
    for depth in range(1, _MAX_LAST_EVENTS + 1):
        layer = indptr[1:][np.diff(indptr) > 4 * depth - 3] - depth
        layer = rng.permutation(layer[weights[layer] > 0])
        rows = np.append(rows, layer[: case_count - len(rows)])
    if not len(rows):
        return []
    rows.sort()
    start = indptr[interactions.get_users(rows)]
    weight = weights[rows] / weights[rows].mean()
    return [TrainingFold(interactions, rows, start, rows, weight, np.inf, len(rows))]


def _drop_events(part: Interactions, user_ids: list[str], positions: Int64Array) -> Interactions:
    """Removes the event at each of `positions` in the history of the matching user."""
    users, mask = part.users.get_indices(user_ids), np.ones(len(part), np.bool_)
    mask[(part.indptr[users] + positions)[users >= 0]] = False
    return part.take(mask)


def compute_case_weights(
    interactions: Interactions, stats: NormalizationStats, repeats: Repeats
) -> Float32Array:
    """Returns each event's weight as a training target.

    A user's first event on an item gets the largest weight of all their events on it, so that a
    view which leads to a purchase counts as one. Without `repeats`, later events are no targets.
    """
    weights = stats.compute_target_weights(interactions)
    if (mask := stats.get_liked_mask(interactions)) is not None:
        weights *= mask
    first_rows = np.full(interactions.item_count, -1, np.int64)
    _credit_first_events(
        interactions.indptr, interactions.item, repeats is not False, first_rows, weights
    )
    return weights


@kernel
def _credit_first_events(
    indptr: Int64Array,
    item: Int32Array,
    repeats: bool,
    first_rows: Int64Array,
    weights: Float32Array,
) -> None:
    """Updates `weights` (events,) in place. `first_rows` (items,) starts at -1."""
    for user in range(len(indptr) - 1):
        for row in range(indptr[user], indptr[user + 1]):
            first_row = first_rows[item[row]]
            if first_row < indptr[user]:
                first_rows[item[row]] = row
            else:
                weights[first_row] = max(weights[first_row], weights[row])
                weights[row] *= repeats


def _sample_cases(
    interactions: Interactions, rows: Array, weights: Float32Array, case_count: int, cut: float
) -> TrainingFold:
    rng = np.random.default_rng(0)
    start, stop = interactions.get_history_bounds(rows)
    is_cold = stop == start
    group = np.unique(start * 2 + is_cold, return_inverse=True)[1]
    group_size = np.bincount(group)[group]
    probability = np.minimum(_MAX_CASES_PER_USER / group_size, 1)
    max_cold_cases = _MAX_COLD_START_RATIO * probability[~is_cold].sum()
    probability[is_cold] *= min(1, max_cold_cases / max(probability[is_cold].sum(), 1))
    # Heavy targets are sampled first. What sampling cannot express stays in the case's weight.
    weights = weights / weights.mean()
    rate = case_count / max(probability.sum(), 1)
    weighted_rate = np.minimum(rate * weights, 1)
    mask = rng.random(len(rows)) < probability * weighted_rate
    weight = np.minimum(_MAX_WEIGHT_PER_USER / np.minimum(group_size[mask], _MAX_CASES_PER_USER), 1)
    weight *= (weights * min(rate, 1) / weighted_rate)[mask]
    return TrainingFold(
        interactions,
        rows[mask],
        start[mask],
        stop[mask],
        weight.astype(np.float32),
        cut,
        case_count,
    )
