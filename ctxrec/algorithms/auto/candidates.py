"""Candidate generation: the few hundred allowed items that the reranker scores."""

import numpy as np

from ctxrec.algorithms.auto.cooccurrences import COSINE, EASE, PROXIMITY, TRANSITION
from ctxrec.algorithms.auto.features.base import NO_ITEM, QueryBatch
from ctxrec.algorithms.auto.features.item_statistics import ItemFeatures
from ctxrec.algorithms.auto.history_weights import (
    LONG_TERM,
    RECENT,
    SESSION,
    SHORT_TERM_ITEMS,
    UNIFORM,
    HistoryWeights,
    get_neighbour_range,
)
from ctxrec.algorithms.auto.neighbour_table import NeighbourTable
from ctxrec.kernels.arrays import BoolArray, Float32Array, Int32Array, Int64Array
from ctxrec.kernels.jit import i64, inline_kernel, kernel, u32, u64
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.selection import CompiledRules, is_allowed, set_mask
from ctxrec.kernels.top_k import pack_key, partition_top_k, unpack_column, unpack_value

TIER_SIZE = 224
"""Each tier of candidates ranks below the previous one, so that pages of a list are consistent."""
_MAX_TIERS = 5

# The offsets of an item's three sums in a scratch buffer with a stride of 4.
_SHORT_TERM, _LONG_TERM, _REPEAT = range(3)
# The candidates per tier from each row of `_compute_retrieval_scores`.
_QUOTAS = np.array([64, 56, 44, 32, 28])
# Older history items use the better half of their neighbours, at no loss of recall.
_FULL_ROW_COUNT, _MIN_NEIGHBOURS = 4, 16
_KEY_BUFFER_SIZE, _INDEX_MASK = 128, (1 << 29) - 1
_CONTEXT_QUOTA, _BOOSTED_QUOTA, _MIN_TRENDING = 3, 16, 24


def get_tier_size(rules: CompiledRules) -> int:
    return max(len(rules.fill_order), 1) if rules.has_candidates else TIER_SIZE


def generate_candidates(
    tables: tuple[NeighbourTable, ...],
    item_features: ItemFeatures,
    context_items: Int32Array,
    batch: QueryBatch,
    rules: CompiledRules,
    depth: int,
) -> Int32Array:
    """Returns (queries, candidates): enough tiers for `depth`, padded with NO_ITEM."""
    tier_size = get_tier_size(rules)
    tier_count = min(-(-depth // tier_size), _MAX_TIERS)
    return _generate_candidates(
        tables,
        item_features,
        context_items,
        batch.history,
        batch.context_columns,
        batch.histories.excluded_indptr,
        batch.histories.excluded_items,
        rules,
        tier_size,
        min(tier_size * tier_count, max(len(item_features.by_trend), 1)),
        get_scratch_buffer("candidate_sums", 4 * batch.item_count, np.float32),
        get_scratch_buffer("touched", batch.item_count + 1, np.int32),
        get_scratch_buffer("excluded_mask", batch.item_count, np.bool_),
    )


@kernel
def _generate_candidates(
    tables: tuple[NeighbourTable, ...],
    item_features: ItemFeatures,
    context_items: Int32Array,
    history: HistoryWeights,
    context_columns: Int32Array,
    excluded_indptr: Int64Array,
    excluded_items: Int32Array,
    rules: CompiledRules,
    tier_size: int,
    width: int,
    sums: Float32Array,
    touched: Int32Array,
    excluded_mask: BoolArray,
) -> Int32Array:
    """Fills each tier with neighbours, then items typical of the context, boosted and trending.

    `context_items` is (context values, n). The last three arrays are scratch buffers by item.
    """
    candidates = np.full((len(context_columns), width), NO_ITEM, np.int32)
    keys, trend = np.empty(_KEY_BUFFER_SIZE, np.int64), item_features.trend
    for query in range(len(candidates)):
        set_mask(excluded_mask, excluded_indptr, excluded_items, query, True)
        linked_count = 0
        for table in tables:
            linked_count = _sum_similarities(
                table, history, query, sums, touched, linked_count, len(trend)
            )
        linked, row, count = touched[:linked_count], candidates[query], 0
        scores = np.empty((len(_QUOTAS), linked_count), np.float32)
        _compute_retrieval_scores(linked, sums, trend, rules, excluded_mask, scores)
        for start in range(0, width, tier_size):
            stop = min(start + tier_size, width)
            if start:
                for index in range(linked_count):
                    if excluded_mask[linked[index]]:
                        scores[:, index] = 0
            for source in range(len(_QUOTAS)):
                quota = min(_QUOTAS[source], stop - _MIN_TRENDING - count)
                if quota > 0:
                    count += _take_top_k(linked, scores, source, keys, row[count : count + quota])
            for item in row[:count]:
                excluded_mask[item] = True
            for column in context_columns[query]:
                limit = min(count + _CONTEXT_QUOTA, stop - _MIN_TRENDING)
                items = context_items[column]
                count = _append_allowed(items, trend, rules, excluded_mask, row, count, limit)
            if len(rules.boost):
                limit, items = min(count + _BOOSTED_QUOTA, stop), rules.fill_order
                count = _append_allowed(items, trend, rules, excluded_mask, row, count, limit)
            items = item_features.by_trend
            count = _append_allowed(items, trend, rules, excluded_mask, row, count, stop)
        set_mask(excluded_mask, excluded_indptr, excluded_items, query, False)
        for item in row[:count]:
            excluded_mask[item] = False
    return candidates


@inline_kernel
def _sum_similarities(
    table: NeighbourTable,
    history: HistoryWeights,
    query: int,
    sums: Float32Array,
    touched: Int32Array,
    count: int,
    item_count: int,
) -> int:
    """Adds to linked items' sums, appends new ones to `touched[:count]`, and returns the count."""
    level, codebook = table.level, table.codebook
    epsilon = np.float32(1e-20)  # keeps the long-term sum of a touched item above 0
    for entry in range(history.indptr[query], history.indptr[query + 1]):
        weights, position = history.values[entry], entry - history.indptr[query]
        short_weight = weights[RECENT] + weights[SESSION]
        long_weight = weights[LONG_TERM] + weights[UNIFORM]
        start, stop = get_neighbour_range(table.indptr, history, query, entry)
        if position >= _FULL_ROW_COUNT:
            stop = min(stop, start + max((stop - start) // 2, _MIN_NEIGHBOURS))
        for link in range(u64(start), u64(stop)):
            item = u32(table.item[link])
            touched[u64(count)] = item
            count += sums[u64(4 * item + _LONG_TERM)] == 0
            unordered = codebook[COSINE, level[link, COSINE]] + codebook[EASE, level[link, EASE]]
            sums[u64(4 * item + _LONG_TERM)] += long_weight * unordered + epsilon
            if position < SHORT_TERM_ITEMS:
                proximity = codebook[PROXIMITY, level[link, PROXIMITY]]
                sequential = proximity + codebook[TRANSITION, level[link, TRANSITION]]
                sums[u64(4 * item + _SHORT_TERM)] += short_weight * sequential
        history_item = i64(history.item[entry])
        if history_item < item_count:
            touched[count] = history_item
            count += sums[4 * history_item + _LONG_TERM] == 0
            sums[4 * history_item + _LONG_TERM] += epsilon
            sums[4 * history_item + _REPEAT] = weights[LONG_TERM] + weights[RECENT]
    return count


@inline_kernel
def _compute_retrieval_scores(
    linked: Int32Array,
    sums: Float32Array,
    trend: Float32Array,
    rules: CompiledRules,
    excluded_mask: BoolArray,
    scores: Float32Array,
) -> None:
    """Writes `scores` (sources, linked items), with 0 for an excluded item, and zeroes `sums`."""
    for index in range(len(linked)):
        item = i64(u32(linked[index]))
        boost = np.float32(is_allowed(rules.allowed, excluded_mask, item))
        if item < len(rules.boost):
            boost *= np.float32(min(rules.boost[item], 1e30))
        short_term = sums[4 * item + _SHORT_TERM] * boost
        long_term = sums[4 * item + _LONG_TERM] * boost
        scores[0, index] = sums[4 * item + _REPEAT] * boost
        scores[1, index] = short_term
        scores[2, index] = long_term * np.sqrt(trend[item])
        scores[3, index] = short_term * trend[item]
        scores[4, index] = long_term
        for offset in range(4):
            sums[4 * item + offset] = 0


@kernel
def _take_top_k(
    linked: Int32Array, scores: Float32Array, source: int, keys: Int64Array, output: Int32Array
) -> int:
    """Fills `output` with the best items by `scores[source]`, and zeroes them for all sources."""
    source_scores, k, key_count, threshold = scores[source], len(output), 0, 0.0
    for index in range(len(source_scores)):
        if source_scores[index] > threshold:
            keys[key_count] = pack_key(source_scores[index], index, _INDEX_MASK)
            key_count += 1
            if key_count == len(keys):
                threshold = unpack_value(partition_top_k(keys, 0, key_count, k), _INDEX_MASK)
                key_count = k
    if key_count > k:
        partition_top_k(keys, 0, key_count, k)
    for position in range(min(key_count, k)):
        index = unpack_column(keys[position], _INDEX_MASK)
        output[position] = linked[index]
        for row in range(len(scores)):
            scores[row, index] = 0
    return min(key_count, k)


@kernel
def _append_allowed(
    items: Int32Array,
    trend: Float32Array,
    rules: CompiledRules,
    excluded_mask: BoolArray,
    output: Int32Array,
    count: int,
    limit: int,
) -> int:
    """Extends `output[:count]` up to `limit` with the first allowed `items` that have events."""
    for item in items:
        if count >= limit:
            break
        has_events = 0 <= item < len(trend) and trend[item] > 0
        if has_events and is_allowed(rules.allowed, excluded_mask, i64(item)):
            output[count], excluded_mask[item] = item, True
            count += 1
    return count
