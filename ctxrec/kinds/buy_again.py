"""`buy_again`: a softmax over the items that the user has bought, of a linear function.

The weights are fitted to the log's newest baskets, and shrunk towards `_PRIOR_WEIGHTS`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import (
    Array,
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    expand_row_indices,
)
from ctxrec.kernels.jit import kernel
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.selection import CompiledRules
from ctxrec.kinds.purchases import BASKET_GAP_SECONDS, Baskets, get_purchase_type_mask
from ctxrec.kinds.trends import compute_growth, sum_decayed
from ctxrec.partitions.base import Partitions
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds, Scorer

# In the order of `_compute_features`. z is the log of the time since the last purchase, as a
# z-score among the logs of the user's intervals for the item.
_PRIOR_WEIGHTS = {
    "log count of baskets": 0.5,
    "log count, decayed by later baskets": 0.3,
    "min(z, 0)": 0.5,
    "min(z, 0), if the intervals are regular": 0.8,
    "max(z, 0)": -0.2,
    "is in the current basket": -5.0,
    "log growth of the item": 0.5,
    "log fraction of the item's purchases that are repeats": 0.5,
    "log purchases of the item": 0.0,
}
_FEATURE_COUNT, _FIRST_ITEM_FEATURE, _ITEM_FEATURE_COUNT = len(_PRIOR_WEIGHTS), 6, 3
_HALF_LIFE_BASKETS, _MIN_Z, _MAX_Z = 5, -4.0, 3.0
_MIN_REGULAR_INTERVALS, _MAX_REGULAR_VARIANCE = 3, 0.1
# Pseudo-counts: of the item's interval in a user's, and of the log's statistics in an item's.
_ITEM_INTERVAL_COUNT, _PSEUDO_COUNT = 0.5, 4
_DEFAULT_INTERVAL = 30 * DAY
# The newest baskets are the training cases, with item features from before them.
_TRAINING_FRACTION, _MAX_CASES, _MAX_CASE_HISTORY = 0.15, 1_000, 1_000
_PRIOR_STRENGTH, _NEWTON_STEPS, _MAX_STEP = 20, 6, 0.5


class RepurchaseModel(NamedTuple):
    """Stored by position."""

    weights: Float64Array
    item_features: Float32Array
    """(items + 1, 4): three features and the mean log interval. The last row is for new items."""

    @classmethod
    def create_default(cls) -> RepurchaseModel:
        features = np.array([[0, 0, 0, np.log(_DEFAULT_INTERVAL)]], np.float32)
        return cls(np.array([*_PRIOR_WEIGHTS.values()]), features)

    @classmethod
    def fit(
        cls, baskets: Partitions[Baskets], sample: Baskets, half_lives: Float64Array
    ) -> RepurchaseModel:
        """The training cases are from `sample`, which has the baskets of some or all users."""
        end_time = max(baskets.collect(_get_end_time))
        if end_time == -np.inf:
            return cls.create_default()
        weights = cls.create_default().weights
        cut = (
            np.quantile(sample.model_time, 1 - _TRAINING_FRACTION) if len(sample.item) else end_time
        )
        sums_at_cut, sums = baskets.sum(_sum_by_item, [cut, end_time], half_lives)
        has_repeat = np.maximum.reduceat(_get_intervals(sample), sample.indptr[:-1]) > 0
        if len(cases := np.flatnonzero(has_repeat & (sample.model_time > cut))):
            cases = cases[:: -(-len(cases) // _MAX_CASES)]
            weights = _train(sample, cases, _compute_item_features(sums_at_cut), weights)
        return cls(weights, _compute_item_features(sums))


@dataclass(frozen=True, eq=False)
class BuyAgain(Scorer):
    model: RepurchaseModel
    purchase_types: frozenset[str] | None
    """If None, every event counts in a history that has no type named like a purchase."""

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        events = histories.queries.events
        type_mask = get_purchase_type_mask(events, self.purchase_types or ())
        mask = events.map_event_types(type_mask, histories.row)
        if self.purchase_types is None:
            queries = expand_row_indices(histories.indptr)
            mask |= np.bincount(queries, mask)[queries] == 0
        histories = histories.filter_entries(mask)
        indptr, items, features = _compute_features(
            histories.indptr[:-1],
            histories.indptr[1:],
            histories.queries.at,
            histories.item,
            histories.time,
            self.model.item_features,
            get_scratch_buffer("positions", histories.item_count, np.int32),
        )
        rows = expand_row_indices(indptr)
        return CSRMatrix(indptr, items, _compute_softmax(features, self.model.weights, rows))

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        _, scored_items, values = self.score(history, rules, depth)
        scores = dict(zip(scored_items.tolist(), values.tolist(), strict=True))
        return [
            [Reason(kind="history", item_id=ids[item], contribution=scores[item])]
            for item in items.tolist()
        ]


def _compute_softmax(
    features: Float64Array, weights: Float64Array, rows: Int32Array
) -> Float64Array:
    """The features are bounded, so the exponential cannot overflow."""
    values = np.exp(np.einsum("ef,f->e", features, weights))
    probabilities: Float64Array = values / np.bincount(rows, values)[rows]
    return probabilities


def _get_end_time(baskets: Baskets) -> float:
    return float(baskets.model_time.max(initial=-np.inf))


def _get_intervals(baskets: Baskets) -> Float64Array:
    user_indptr, timestamps = baskets.indptr[baskets.user_indptr], baskets.expand(baskets.timestamp)
    return _find_intervals(user_indptr, baskets.item, timestamps, baskets.item_count)


def _sum_by_item(baskets: Baskets, end_times: list[float], half_lives: Float64Array) -> list[Array]:
    """Returns, for the purchases up to each of `end_times`, (5, items + 1) sums.

    They are of purchases, repeats, log intervals, and purchases decayed by each half-life.
    """
    intervals, model_times = _get_intervals(baskets), baskets.expand(baskets.model_time)
    size, results = baskets.item_count + 1, []
    for end_time in end_times:
        mask = model_times <= end_time
        items, is_repeat = baskets.item[mask], mask & (intervals > 0)
        sums = [
            np.bincount(items, None, size),
            np.bincount(baskets.item[is_repeat], None, size),
            np.bincount(baskets.item[is_repeat], np.log(intervals[is_repeat]), size),
            *sum_decayed(items, 1, end_time - model_times[mask], half_lives, size),
        ]
        results.append(np.array(sums))
    return results


def _compute_item_features(sums: Float64Array) -> Float32Array:
    counts, repeat_counts, interval_sums = sums[:3]
    repeat_count = repeat_counts.sum()
    mean_rate = (repeat_count + 1) / (counts.sum() + 1)
    mean_interval = (
        interval_sums.sum() / repeat_count if repeat_count else np.log(_DEFAULT_INTERVAL)
    )
    columns = (
        np.log(compute_growth(sums[3:])),
        np.log((repeat_counts + _PSEUDO_COUNT * mean_rate) / (counts + _PSEUDO_COUNT)),
        np.log1p(counts),
        (interval_sums + _PSEUDO_COUNT * mean_interval) / (repeat_counts + _PSEUDO_COUNT),
    )
    return np.stack(columns, axis=1).astype(np.float32)


def _train(
    baskets: Baskets,
    cases: Int64Array,
    item_features: Float32Array,
    prior: Float64Array,
) -> Float64Array:
    """Maximizes the likelihood of the repeats in the baskets `cases`, by damped Newton steps."""
    timestamps = baskets.expand(baskets.timestamp)
    users = np.searchsorted(baskets.user_indptr, cases, "right") - 1
    stop = baskets.indptr[cases]
    start = np.maximum(baskets.indptr[baskets.user_indptr[users]], stop - _MAX_CASE_HISTORY)
    positions = get_scratch_buffer("positions", baskets.item_count, np.int32)
    indptr, items, features = _compute_features(
        start, stop, baskets.timestamp[cases], baskets.item, timestamps, item_features, positions
    )
    rows = expand_row_indices(indptr)
    labels = _find_labels(indptr, items, stop, baskets.indptr[cases + 1], baskets.item, positions)
    weights, penalty = prior.copy(), _PRIOR_STRENGTH * np.eye(len(prior))
    case_weights = (np.bincount(rows, labels) > 0)[rows]
    for _ in range(_NEWTON_STEPS):
        probabilities = _compute_softmax(features, weights, rows) * case_weights
        weighted = features * probabilities[:, None]
        means = np.add.reduceat(weighted, indptr[:-1])
        gradient = (labels - probabilities) @ features - penalty @ (weights - prior)
        step = np.linalg.solve(weighted.T @ features - means.T @ means + penalty, gradient)
        weights += step / max(1, np.abs(step).max() / _MAX_STEP)
    return weights


@kernel
def _find_labels(
    indptr: Int64Array,
    items: Int32Array,
    start: Int64Array,
    stop: Int64Array,
    basket_items: Int32Array,
    is_bought: Int32Array,
) -> Float64Array:
    """Spreads a label of 1 over each row's `items` that are in `basket_items[start:stop]`."""
    labels = np.zeros(len(items))
    for row in range(len(start)):
        count = 0
        for item in basket_items[start[row] : stop[row]]:
            is_bought[item] = 1
        for entry in range(indptr[row], indptr[row + 1]):
            count += is_bought[items[entry]]
        for entry in range(indptr[row], indptr[row + 1]):
            labels[entry] = is_bought[items[entry]] / max(count, 1)
        for item in basket_items[start[row] : stop[row]]:
            is_bought[item] = 0
    return labels


@kernel
def _find_intervals(
    indptr: Int64Array, items: Int32Array, timestamps: Float64Array, item_count: int
) -> Float64Array:
    """Returns the seconds since the same user's previous entry of the item, or else 0."""
    intervals, last_entries = np.zeros(len(items)), np.full(item_count, -1)
    for user in range(len(indptr) - 1):
        for entry in range(indptr[user], indptr[user + 1]):
            if last_entries[items[entry]] >= indptr[user]:
                intervals[entry] = timestamps[entry] - timestamps[last_entries[items[entry]]]
            last_entries[items[entry]] = entry
    return intervals


@kernel
def _compute_features(
    start: Int64Array,
    stop: Int64Array,
    at: Float64Array,
    item: Int32Array,
    time: Float64Array,
    item_features: Float32Array,
    positions: Int32Array,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Returns (indptr, items, features) for the distinct items of each history `start:stop`.

    `positions` (items,) is a scratch buffer, which holds an item's row plus 1.
    """
    total = 0
    for query in range(len(start)):
        total += stop[query] - start[query]
    indptr, items, nnz = np.zeros(len(start) + 1, np.int64), np.empty(total, np.int32), 0
    features = np.zeros((total, _FEATURE_COUNT))
    for query in range(len(start)):
        basket, basket_time = 0, 0.0
        # In this pass, a row holds: basket count, decayed count, last basket, its time, and the
        # sum and the sum of squares of the log intervals.
        for entry in range(start[query], stop[query]):
            if not basket or time[entry] - time[entry - 1] > BASKET_GAP_SECONDS:
                basket, basket_time = basket + 1, time[entry]
            if not positions[item[entry]]:
                items[nnz] = item[entry]
                nnz += 1
                positions[item[entry]] = nnz
            sums = features[positions[item[entry]] - 1]
            if sums[2] != basket:
                log_interval = np.log(basket_time - sums[3]) if sums[0] else 0.0
                sums[0] += 1
                sums[1] = sums[1] * np.exp2((sums[2] - basket) / _HALF_LIFE_BASKETS) + 1
                sums[2], sums[3] = basket, basket_time
                sums[4] += log_interval
                sums[5] += log_interval * log_interval
        for index in range(indptr[query], nnz):
            row = features[index]
            statistics = item_features[min(items[index], len(item_features) - 1)]
            positions[items[index]] = 0
            interval_count, elapsed = row[0] - 1, max(at[query] - row[3], 1.0)
            prior_sum = _ITEM_INTERVAL_COUNT * statistics[_ITEM_FEATURE_COUNT]
            mean = (row[4] + prior_sum) / (interval_count + _ITEM_INTERVAL_COUNT)
            divisor = max(interval_count, 1.0)
            squared_errors = row[5] - row[4] * row[4] / divisor
            z = (np.log(elapsed) - mean) / np.sqrt((squared_errors + 1) / divisor)
            is_regular = interval_count >= _MIN_REGULAR_INTERVALS and (
                squared_errors / divisor < _MAX_REGULAR_VARIANCE
            )
            row[0] = np.log(row[0])
            row[1] = np.log(row[1] * np.exp2((row[2] - basket - 1) / _HALF_LIFE_BASKETS) + 0.01)
            row[2] = min(max(z, _MIN_Z), 0.0)
            row[3] = row[2] * is_regular
            row[4] = max(min(z, _MAX_Z), 0.0)
            row[5] = elapsed <= BASKET_GAP_SECONDS
            for column in range(_ITEM_FEATURE_COUNT):
                row[_FIRST_ITEM_FEATURE + column] = statistics[column]
        indptr[query + 1] = nnz
    return indptr, items[:nnz], features[:nnz]
