"""Ranking for `objective.value`: a score is the item's probability times its value."""

from dataclasses import dataclass, field

import numpy as np

from ctxrec.data.aggregates import count_items
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import Array, CSRMatrix, Float64Array, Int32Array, lengths_to_indptr
from ctxrec.kernels.selection import CompiledRules
from ctxrec.partitions.blocks import split_into_blocks
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.rules_cache import RulesCache
from ctxrec.ranking.scorer import ItemIds, ScorerWrapper

# The fraction of an item's users, rounded up, whose values are lowered to the next highest.
_WINSORIZED_FRACTION = 0.02
# One user's value is uncorroborated, so it is capped at this quantile of the items' values.
_SINGLE_USER_QUANTILE = 0.9
# A value this many times that of all but the top 1% of the items is a data error.
_OUTLIER_RATIO, _OUTLIER_QUANTILE = 100, 0.99
# Relative to the median. It keeps items with no positive value in order of probability.
_MIN_VALUE = 1e-6
# Of a (user, item) pair, with the copies that sorting makes.
_BYTES_PER_PAIR = 80


def compute_item_values(targets: Log) -> Float64Array:
    """Returns each item's winsorized mean over users of their mean value; NaN if it has none."""
    item_values, counts = np.full(targets.item_count, np.nan), np.zeros(targets.item_count, int)
    for start, stop in split_into_blocks(count_items(targets) * _BYTES_PER_PAIR):
        parts = targets.partitions.collect(_compute_user_means, start, stop)
        items, values = map(np.concatenate, zip(*parts, strict=True))
        counts[start:stop] = block_counts = np.bincount(items, minlength=stop - start)
        sums = _sum_winsorized(items, values, block_counts)
        np.divide(sums, block_counts, item_values[start:stop], where=block_counts > 0)
    if not counts.any():
        return item_values
    cap = np.quantile(item_values[counts > 0], _SINGLE_USER_QUANTILE, method="lower")
    return np.where(counts == 1, np.minimum(item_values, cap), item_values)


def _compute_user_means(part: Interactions, start: int, stop: int) -> tuple[Array, Array]:
    """Returns the item, minus `start`, and the mean value of each (user, item) pair."""
    if part.value is None:
        return np.empty(0, np.int64), np.empty(0)
    rows = np.flatnonzero(~np.isnan(part.value) & (part.item >= start) & (part.item < stop))
    keys = (part.item[rows] - start).astype(np.int64) << 32 | part.get_users(rows)
    keys, pairs, event_counts = np.unique(keys, return_inverse=True, return_counts=True)
    return keys >> 32, np.bincount(pairs, part.value[rows]) / event_counts


def _sum_winsorized(items: Array, values: Array, counts: Array) -> Array:
    order = np.lexsort((values, items))
    items, values, indptr = items[order], values[order], lengths_to_indptr(counts)
    trimmed = np.minimum(np.ceil(_WINSORIZED_FRACTION * counts).astype(np.int64), counts - 1)
    values = values.clip(
        values[(indptr[:-1] + np.minimum(trimmed, (counts - 1) // 2))[items]].clip(max=0),
        values[(indptr[1:] - 1 - trimmed)[items]],
    )
    return np.bincount(items, values, len(counts))


def normalize_item_values(values: Float64Array, item_count: int) -> Float64Array | None:
    """Returns (item_count + 1,) factors, or None if no value is positive.

    An item with no value gets the median, and so does the last entry, for any unknown item.
    """
    if not len(positive := values[values > 0]):
        return None
    median = float(np.quantile(positive, 0.5, method="lower"))
    high = np.quantile(positive, _OUTLIER_QUANTILE, method="lower")
    factors = np.full(item_count + 1, median)
    factors[: len(values)] = np.where(values > _OUTLIER_RATIO * high, high, values)
    factors[np.isnan(factors)] = median
    return factors.clip(_MIN_VALUE * median)


@dataclass(frozen=True, eq=False)
class ValueScorer(ScorerWrapper):
    """Multiplies the scores of `scorer` by `factors`, except those of similar items."""

    factors: Float64Array
    _boosts: RulesCache[Float64Array] = field(default_factory=RulesCache)

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        if histories.queries.anchor_start is not None:
            return self.scorer.score(histories, rules, depth)
        scores = self.scorer.score(histories, self._add_boost(rules), depth)
        return scores._replace(data=scores.data * self.factors.take(scores.indices, mode="clip"))

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        if history.queries.anchor_start is not None:
            return self.scorer.explain(history, rules, depth, items, ids)
        explanations = self.scorer.explain(history, self._add_boost(rules), depth, items, ids)
        factors = self.factors.take(items, mode="clip").tolist()
        for reasons, factor in zip(explanations, factors, strict=True):
            for reason in reasons:
                reason["contribution"] *= factor
        return explanations

    def _add_boost(self, rules: CompiledRules) -> CompiledRules:
        """A scorer prunes candidates by `boost`, so it must see the factors as one."""
        if not len(rules.boost):
            return rules._replace(boost=self.factors)
        boost = self._boosts.get_or_create(rules, self._multiply_boost, len(rules.boost))
        return rules._replace(boost=boost)

    def _multiply_boost(self, rules: CompiledRules) -> Float64Array:
        return rules.boost * self.factors.take(np.arange(len(rules.boost)), mode="clip")
