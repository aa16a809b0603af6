"""Builds lists from scores: top n, popular fill, caps, diversity and pins, for every model."""

from typing import NamedTuple

import numpy as np

from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
)
from ctxrec.kernels.jit import i64, inline_kernel, kernel
from ctxrec.kernels.selection import CompiledRules, RankedLists, is_allowed, set_mask
from ctxrec.kernels.top_k import heap_push, heap_sort

MODEL, POPULAR, PINNED = range(3)
"""The codes of `RankedLists.source`."""
DIVERSITY_WINDOW = 100
"""With diversity, each position is filled from this many of the best remaining items."""
DIVERSITY_LOOKBACK = 10
"""With diversity, an item is compared with this many preceding items."""


class Merchandising(NamedTuple):
    """The rules that depend on an item's position or on the rest of its list."""

    pin_items: Int32Array
    pin_positions: Int32Array
    """Ascending, and counted from 0 across pages."""
    group_indptr: Int64Array
    groups: Int32Array
    """Each item's capped groups, in CSR form: its categories and attribute values."""
    group_limits: Int32Array
    page_group_count: int
    """The count of leading groups that are capped within each page, not across pages."""
    feature_indptr: Int64Array
    features: Int32Array
    feature_values: Float32Array
    """Each item's sparse vector, in CSR form. A dot product is a similarity from 0 to 1."""
    feature_count: int
    diversity: float


class QueryItems(NamedTuple):
    """Three lists of items per query, each in CSR form."""

    excluded_indptr: Int64Array
    excluded: Int32Array
    unpinnable_indptr: Int64Array
    unpinnable: Int32Array
    """The exclusions that also apply to pins. It is read only if there are pins."""
    served_indptr: Int64Array
    served: Int32Array
    """The items of earlier pages, in order."""


@inline_kernel
def _get_range(indptr: Int64Array, row: int) -> tuple[int, int]:
    if row >= len(indptr) - 1:
        return 0, 0
    return indptr[row], indptr[row + 1]


@inline_kernel
def _is_capped(merchandising: Merchandising, group_counts: Int32Array, item: int) -> bool:
    start, stop = _get_range(merchandising.group_indptr, item)
    for entry in range(start, stop):
        group = merchandising.groups[entry]
        if group_counts[group] >= merchandising.group_limits[group]:
            return True
    return False


@inline_kernel
def _count_groups(
    merchandising: Merchandising, group_counts: Int32Array, item: int, first_group: int
) -> None:
    start, stop = _get_range(merchandising.group_indptr, item)
    for entry in range(start, stop):
        if merchandising.groups[entry] >= first_group:
            group_counts[merchandising.groups[entry]] += 1


@inline_kernel
def _clear_groups(merchandising: Merchandising, group_counts: Int32Array, item: int) -> None:
    start, stop = _get_range(merchandising.group_indptr, item)
    for entry in range(start, stop):
        group_counts[merchandising.groups[entry]] = 0


@inline_kernel
def _get_boost(rules: CompiledRules, item: int) -> float:
    return float(rules.boost[item]) if item < len(rules.boost) else 1.0


@inline_kernel
def _sort_best_scores(
    scores: CSRMatrix,
    query: int,
    min_score: float,
    tie_rank: Int32Array,
    rules: CompiledRules,
    excluded_mask: BoolArray,
    values: Float64Array,
    keys: Int32Array,
) -> int:
    """Fills `values` and `keys` with the best scores and their tie ranks; returns the count."""
    heap_size, threshold = 0, min_score
    for entry in range(scores.indptr[query], scores.indptr[query + 1]):
        item = i64(scores.indices[entry])
        score = scores.data[entry] * _get_boost(rules, item)
        if (
            score >= threshold
            and score > min_score
            and is_allowed(rules.allowed, excluded_mask, item)
        ):
            key = i64(tie_rank[item]) if item < len(tie_rank) else item
            heap_size = heap_push(values, keys, heap_size, score, key)
            threshold = values[0] if heap_size == len(values) else threshold
    heap_sort(values, keys, heap_size)
    return heap_size


@inline_kernel
def _update_profile(
    merchandising: Merchandising,
    profile: Float32Array,
    served: Int32Array,
    page: Int32Array,
    is_added: bool,
) -> None:
    """Adds the vectors of the last items of `served` + `page` to `profile`, or zeroes them."""
    for distance in range(1, min(DIVERSITY_LOOKBACK, len(served) + len(page)) + 1):
        index = len(page) - distance
        item = page[index] if index >= 0 else served[len(served) + index]
        start, stop = _get_range(merchandising.feature_indptr, i64(item))
        for entry in range(start, stop):
            feature = merchandising.features[entry]
            profile[feature] = (profile[feature] + merchandising.feature_values[entry]) * is_added


@inline_kernel
def _select_diverse(
    merchandising: Merchandising, profile: Float32Array, window: Int32Array, pool: RankedLists
) -> int:
    """Returns the index j in `window` of the lowest cost, among entries of the first one's source.

    cost = (1 - diversity) * sqrt(j / DIVERSITY_WINDOW) + diversity * dot(vector, profile).
    """
    best_index, best_cost, diversity = 0, np.inf, merchandising.diversity
    for index in range(len(window)):
        cost = (1 - diversity) * np.sqrt(index / DIVERSITY_WINDOW)
        if cost >= best_cost or pool.source[0, window[index]] != pool.source[0, window[0]]:
            break
        start, stop = _get_range(merchandising.feature_indptr, i64(pool.item[0, window[index]]))
        for entry in range(start, stop):
            weight = profile[merchandising.features[entry]]
            cost += diversity * merchandising.feature_values[entry] * weight
        if cost < best_cost:
            best_index, best_cost = index, cost
    return best_index


@inline_kernel
def _set_entry(
    lists: RankedLists, row: int, index: int, item: int, score: float, source: int
) -> None:
    lists.item[row, index], lists.score[row, index] = item, score
    lists.source[row, index] = source


@inline_kernel
def _find_pins(
    merchandising: Merchandising,
    query_items: QueryItems,
    query: int,
    excluded_mask: BoolArray,
    pins: Array,
) -> int:
    """Fills `pins` with the indices of the pins that apply to `query`, and returns their count."""
    pin_count, indptr, items = 0, query_items.unpinnable_indptr, query_items.unpinnable
    if len(pins):
        set_mask(excluded_mask, indptr, items, query, True)
        for pin in range(len(pins)):
            pins[pin_count] = pin
            pin_count += not excluded_mask[merchandising.pin_items[pin]]
        set_mask(excluded_mask, indptr, items, query, False)
    return pin_count


@kernel
def assemble_lists(
    scores: CSRMatrix,
    min_score: float,
    prior: Float64Array,
    tie_order: Int32Array,
    tie_rank: Int32Array,
    query_items: QueryItems,
    rules: CompiledRules,
    merchandising: Merchandising,
    fill: bool,
    lists: RankedLists,
    excluded_mask: BoolArray,
    group_counts: Int32Array,
    profile: Float32Array,
) -> None:
    """Writes into `lists` the best allowed items above `min_score`, then the popular fill.

    `scores` is (queries, items) and `lists.item` is (queries, depth). A fill item with a positive
    `prior` counts as a model result. `excluded_mask` (items,), `group_counts` (groups,) and
    `profile` (features,) are scratch buffers. An item beyond `tie_rank` has its index as its rank.

    Items are appended to a pool in rank order, on demand. Each position takes a pin, or else an
    item from the window: the first entries of the pool that are neither taken nor capped.
    """
    depth, shape = lists.item.shape[1], (1, len(excluded_mask))
    pool = RankedLists(
        np.empty(shape, np.int32), np.empty(shape), lists.length, np.empty(shape, np.int8)
    )
    values, keys = np.empty(len(excluded_mask) + 1), np.empty(len(excluded_mask) + 1, np.int32)
    window = np.empty(DIVERSITY_WINDOW if merchandising.diversity else 1, np.int32)
    pin_items, pins = merchandising.pin_items, np.empty_like(merchandising.pin_items)
    for query in range(len(lists.length)):
        start, stop = _get_range(query_items.served_indptr, query)
        served = query_items.served[start:stop]
        pin_count = _find_pins(merchandising, query_items, query, excluded_mask, pins)
        set_mask(excluded_mask, query_items.excluded_indptr, query_items.excluded, query, True)
        for item in served:
            _count_groups(merchandising, group_counts, i64(item), merchandising.page_group_count)
        for pin in pins[:pin_count]:
            is_on_page = merchandising.pin_positions[pin] < len(served) + depth
            first_group = 0 if is_on_page else merchandising.page_group_count
            _count_groups(merchandising, group_counts, i64(pin_items[pin]), first_group)
            excluded_mask[pin_items[pin]] = True
        block_size = (2 * depth if len(merchandising.groups) else depth) + len(window) - 1
        length, next_pin, window_length, pool_length, next_entry, next_fill = 0, 0, 0, 0, 0, 0
        while length < depth:
            while window_length < len(window):
                if next_entry < pool_length:
                    if not _is_capped(merchandising, group_counts, i64(pool.item[0, next_entry])):
                        window[window_length] = next_entry
                        window_length += 1
                    next_entry += 1
                elif block_size:
                    count = _sort_best_scores(
                        scores,
                        query,
                        min_score,
                        tie_rank,
                        rules,
                        excluded_mask,
                        values[:block_size],
                        keys[:block_size],
                    )
                    for index in range(count):
                        item = i64(keys[index])
                        item = i64(tie_order[item]) if item < len(tie_rank) else item
                        _set_entry(pool, 0, pool_length, item, values[index], MODEL)
                        excluded_mask[item] = True
                        pool_length += 1
                    block_size = 4 * block_size if count == block_size else 0
                elif next_fill < len(rules.fill_order):
                    item = i64(rules.fill_order[next_fill])
                    score = prior[item] * _get_boost(rules, item) if item < len(prior) else 0.0
                    next_fill += 1
                    if not (fill or score > 0):
                        next_fill = len(rules.fill_order)
                    elif not excluded_mask[item]:
                        source = MODEL if score > 0 else POPULAR
                        _set_entry(pool, 0, pool_length, item, score, source)
                        pool_length += 1
                else:
                    break
            # A pin beyond the end of the list moves up to the end.
            if next_pin < pin_count and (
                merchandising.pin_positions[pins[next_pin]] <= len(served) + length
                or not window_length
            ):
                _set_entry(lists, query, length, i64(pin_items[pins[next_pin]]), 0.0, PINNED)
                next_pin += 1
            elif window_length:
                best_index, page = 0, lists.item[query, :length]
                if merchandising.diversity:
                    _update_profile(merchandising, profile, served, page, True)
                    best_index = _select_diverse(
                        merchandising, profile, window[:window_length], pool
                    )
                    _update_profile(merchandising, profile, served, page, False)
                entry = window[best_index]
                item, source = i64(pool.item[0, entry]), i64(pool.source[0, entry])
                _set_entry(lists, query, length, item, pool.score[0, entry], source)
                _count_groups(merchandising, group_counts, item, 0)
                # The window is re-checked only if this item has filled one of its groups.
                has_filled_group, count = _is_capped(merchandising, group_counts, item), 0
                for index in range(window_length):
                    item = i64(pool.item[0, window[index]])
                    window[count] = window[index]
                    count += index != best_index and not (
                        has_filled_group and _is_capped(merchandising, group_counts, item)
                    )
                window_length = count
            else:
                break
            length += 1
        lists.length[query] = length
        for index in range(length, depth):
            _set_entry(lists, query, index, i64(-1), 0.0, MODEL)
        set_mask(excluded_mask, query_items.excluded_indptr, query_items.excluded, query, False)
        for item in pool.item[0, :pool_length]:
            excluded_mask[item] = False
        for items in (pin_items, served, lists.item[query, :length]):
            for item in items:
                excluded_mask[item] = False
                _clear_groups(merchandising, group_counts, i64(item))
