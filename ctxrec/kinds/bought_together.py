"""`bought_together`: score(j) = sum over cart items i of (P(j | i) * sqrt(growth of j))^1.5.

P(j | i) is the weighted fraction of the baskets with i that also have j. For an item with few
baskets, it is shrunk towards the same fraction among the item's buyers. Near-duplicates of the
cart's items, such as other colours, take at most every second position.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctxrec.content.alignment import AlignedContent
from ctxrec.kernels.arrays import Array, CSRMatrix, Float64Array, Int32Array
from ctxrec.kernels.partitioned_product import Factors, sum_products_top_k
from ctxrec.kernels.selection import CompiledRules
from ctxrec.kernels.sparse import (
    extract_dense_block,
    find_last_entries,
    multiply,
    stack_rows,
    transpose,
)
from ctxrec.kinds.purchases import Baskets
from ctxrec.kinds.trends import compute_growth, sum_decayed
from ctxrec.partitions.base import Partitions
from ctxrec.ranking.explanations import create_history_reasons
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds, Scorer

# These two bound the pairs per event. A larger basket is split; a user keeps the newest items.
_MAX_BASKET_ITEMS, _MAX_USER_ITEMS = 128, 30
_PSEUDO_COUNT, _USER_WEIGHT = 3, 2
# Above 1, so that one strong link in a cart outweighs several weak ones.
_EXPONENT = 1.5
# Only this many of the best items are checked for a content similarity above the threshold.
_CHECKED_COUNT, _DUPLICATE_SIMILARITY = 32, 0.4
# A very large catalogue gets shorter rows.
_MAX_ENTRIES, _MIN_NEIGHBOURS, _MAX_NEIGHBOURS = 10_000_000, 16, 64


def fit_complements(
    baskets: Partitions[Baskets], now: float, half_lives: Float64Array
) -> CSRMatrix:
    """Returns the (items, items) terms of the score, best first. `now` is in model time."""
    sets = baskets.map(_weight_item_sets, now, half_lives)
    counts, (basket_totals, *basket_sums), (user_totals, *user_sums) = sets.sum(_get_totals)
    pseudo_count, user_pseudo_count = (
        _PSEUDO_COUNT * (weight_sum / set_count if set_count else 1)
        for weight_sum, set_count in (basket_sums, user_sums)
    )
    basket_scales = 1 / (basket_totals + pseudo_count)
    user_scales = _USER_WEIGHT * pseudo_count * basket_scales / (user_totals + user_pseudo_count)
    factors = sets.map(_create_factors, basket_scales, user_scales, np.sqrt(compute_growth(counts)))
    del sets
    item_count = len(basket_scales)
    k = int(np.clip(_MAX_ENTRIES // max(item_count, 1), _MIN_NEIGHBOURS, _MAX_NEIGHBOURS))
    table = sum_products_top_k(factors, item_count, k)
    return table._replace(data=(table.data**_EXPONENT).astype(np.float32))


class _ItemSets(NamedTuple):
    """Each row is a set of items, and has that set's weight in all of its entries."""

    by_basket: CSRMatrix
    by_user: CSRMatrix
    totals: tuple[Float64Array, tuple[Array, float, int], tuple[Array, float, int]]
    """The decayed purchase counts; for each matrix, its item sums, weight sum and set count."""


def _weight_item_sets(baskets: Baskets, now: float, half_lives: Float64Array) -> _ItemSets:
    item_count, indptr, ages = baskets.item_count, baskets.indptr, now - baskets.model_time
    positions = np.arange(len(baskets.item)) - baskets.expand(indptr[:-1])
    chunk_indptr = np.append(np.flatnonzero(positions % _MAX_BASKET_ITEMS == 0), len(positions))
    # A basket of one item has no information about its complements.
    other_counts = np.diff(indptr) - 1
    weights = np.exp2(-ages / half_lives[1]) * (other_counts > 0)
    weights /= np.sqrt(np.maximum(other_counts, 1))
    by_basket = CSRMatrix(chunk_indptr, baskets.item, baskets.expand(weights))

    user_indptr, entries = find_last_entries(
        indptr[baskets.user_indptr], baskets.item, item_count, _MAX_USER_ITEMS
    )
    lengths = np.diff(user_indptr)
    user_weights = np.maximum(lengths, 1) ** -0.5 * (lengths > 0)
    by_user = CSRMatrix(user_indptr, baskets.item[entries], np.repeat(user_weights, lengths))

    def sum_weights(matrix: CSRMatrix, set_weights: Array) -> tuple[Array, float, int]:
        item_sums = np.bincount(matrix.indices, matrix.data, item_count)
        return item_sums, set_weights.sum(), int(np.count_nonzero(set_weights))

    counts = sum_decayed(baskets.item, 1, baskets.expand(ages), half_lives, item_count)
    totals = counts, sum_weights(by_basket, weights), sum_weights(by_user, user_weights)
    return _ItemSets(by_basket, by_user, totals)


def _get_totals(sets: _ItemSets) -> Any:
    return sets.totals


def _create_factors(
    sets: _ItemSets, basket_scales: Float64Array, user_scales: Float64Array, boosts: Float64Array
) -> Factors:
    """Entry (i, s) of the left factor is what set s adds to P(j | i) for each other j of it."""
    matrices = [
        matrix._replace(data=matrix.data * scales[matrix.indices])
        for matrix, scales in ((sets.by_basket, basket_scales), (sets.by_user, user_scales))
    ]
    left = transpose(stack_rows(matrices), len(boosts))
    right = transpose(left, int(left.indices.max(initial=0)) + 1)
    return left, right._replace(data=boosts[right.indices])


@dataclass(frozen=True, eq=False)
class BoughtTogether(Scorer):
    complements: CSRMatrix
    content: AlignedContent | None

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        carts = CSRMatrix(histories.indptr, histories.item, np.ones(len(histories.item)))
        scores = multiply(carts, self.complements, histories.item_count)
        if self.content:
            for query in range(len(histories)):
                _space_duplicates(self.content, carts.get_row(query)[0], *scores.get_row(query))
        return scores

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        contributions = extract_dense_block(self.complements, history.item, items)
        scores = extract_dense_block(
            self.score(history, rules, depth), np.zeros(1, np.int32), items
        )
        contributions *= scores / contributions.sum(axis=0)
        return create_history_reasons(contributions, history.item, ids)


def _space_duplicates(
    content: AlignedContent, cart: Int32Array, items: Int32Array, scores: Float64Array
) -> None:
    """Lowers in place the score of the k-th near-duplicate to below that of the k-th other item."""
    best = np.argsort(-scores, kind="stable")[: _CHECKED_COUNT + len(cart)]
    best = best[(items[best] != cart[:, None]).all(axis=0)]
    similarities = content.compute_similarities(cart, items[best]).max(axis=0)
    is_duplicate = similarities > _DUPLICATE_SIMILARITY
    duplicates, others = best[is_duplicate], best[~is_duplicate]
    if len(others):
        ranks = np.arange(len(duplicates))
        limits = scores[others.take(ranks, mode="clip")] * (1 - 1e-6 * (ranks + 1))
        scores[duplicates] = np.minimum(scores[duplicates], limits)
