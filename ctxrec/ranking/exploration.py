"""`exploration`: gives a fraction of a list's positions to items with few or no events.

Items are chosen by Thompson sampling of their response rate, times their match with the user.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

import numpy as np

from ctxrec.content.alignment import AlignedContent
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import Array, Float32Array, Float64Array, Int32Array, pad_array
from ctxrec.kernels.list_assembly import PINNED, Merchandising
from ctxrec.kernels.selection import CompiledRules, RankedLists
from ctxrec.limits import MAX_PAGED_ITEMS
from ctxrec.ranking.histories import Histories, read_histories
from ctxrec.ranking.queries import Queries
from ctxrec.ranking.ranker import Ranker
from ctxrec.ranking.request import SOURCES
from ctxrec.ranking.rules import RuleSet
from ctxrec.ranking.rules_cache import RulesCache

EXPLORED = SOURCES.index("exploration")
# An item is explored until it has this many events, if its first one is in this newest fraction of
# the log's time span. An older item with fewer than _MAX_OLD_EVENTS is used if there are too few.
_MAX_EVENTS, _MAX_AGE_FRACTION, _MAX_OLD_EVENTS, _OLD_WEIGHT = 20, 0.1, 5, 1e-6
# The prior of an item's response rate is one response in this many impressions.
_PRIOR_IMPRESSIONS = 20
# An event implies at least this many impressions, which may be unreported, or outside any list.
_MIN_IMPRESSIONS_PER_EVENT = 4
_SAMPLE_SIZE, _RETRIEVED_COUNT, _MAX_HISTORY_EVENTS = 48, 32, 32
# An item unlike the history has this match, and a duplicate of its items has about 1.
_MIN_MATCH = 0.002
# A user's draw is constant for this long, so that pages, batches and why-not agree.
_DRAW_SECONDS = 600


class ImpressionCounts(NamedTuple):
    """By item id, because an item may be shown before the model has an index for it."""

    item_ids: Array
    """As `Vocabulary.to_array` returns them."""
    counts: Float64Array

    @classmethod
    def from_mapping(cls, counts: Mapping[str, int]) -> ImpressionCounts:
        return cls(Vocabulary(list(counts)).to_array(), np.array([*counts.values()], np.float64))

    def add_events(self, events: Log) -> ImpressionCounts:
        """Returns the counts with the impressions among `events` added."""
        is_impression = np.array(
            list(map(events.settings.is_impression, events.schema.event_types))
        )
        if not is_impression.any():
            return self
        added = events.partitions.sum(_count_impressions, is_impression)
        ids = Vocabulary.from_array(self.item_ids).ids
        counts = Counter(dict(zip(ids, self.counts.tolist(), strict=True)))
        counts.update({events.items[i]: int(added[i]) for i in np.flatnonzero(added).tolist()})
        return self.from_mapping(counts)

    def align_with(self, items: Vocabulary) -> Float64Array:
        counts = np.zeros(len(items) + 1)
        counts[items.get_indices(Vocabulary.from_array(self.item_ids).ids)] = self.counts
        return counts[:-1]


def _count_impressions(part: Interactions, is_impression: Array) -> Array:
    return np.bincount(part.item[part.map_event_types(is_impression)], None, part.item_count)


NO_IMPRESSIONS = ImpressionCounts.from_mapping({})


class _Pool(NamedTuple):
    """The items that may be explored under one set of rules."""

    weights: Float64Array
    """By item: the factor on its response rate; 0 outside the pool."""
    tiers: list[tuple[Int32Array, Float64Array]]
    """The new items and then the old ones, each with cumulative sampling weights."""
    row_weights: Float32Array
    """By catalogue row, for retrieval."""


class ResponseRates(NamedTuple):
    """By item: the gamma posterior of its responses per impression, and its eligibility."""

    shapes: Float64Array
    rates: Float64Array
    weights: Float64Array
    """1 for a new item, _OLD_WEIGHT for an old one with few events, and else 0."""

    @classmethod
    def estimate(
        cls,
        event_counts: Float64Array,
        first_timestamps: Float64Array,
        newest_timestamp: float,
        impression_counts: Float64Array,
    ) -> ResponseRates:
        """`impression_counts` has every item. An item without events has an infinite timestamp."""
        event_counts = pad_array(event_counts, len(impression_counts))
        ages = newest_timestamp - pad_array(first_timestamps, len(event_counts), np.inf)
        is_new = (ages < _MAX_AGE_FRACTION * ages.max(initial=0)) & (event_counts < _MAX_EVENTS)
        weights = np.where(is_new, 1, _OLD_WEIGHT * (event_counts < _MAX_OLD_EVENTS))
        responses = event_counts * is_new
        exposure_counts = np.maximum(impression_counts, _MIN_IMPRESSIONS_PER_EVENT * responses)
        return cls(1 + responses, _PRIOR_IMPRESSIONS + exposure_counts, weights)


@dataclass(frozen=True, eq=False)
class Explorer:
    content: AlignedContent
    estimate_rates: Callable[[], ResponseRates]
    """Called on first use."""
    _pools: RulesCache[_Pool] = field(default_factory=RulesCache)

    def rank(
        self, ranker: Ranker, queries: Queries, rules: RuleSet, depth: int, fraction: float
    ) -> RankedLists:
        """Returns the lists of `ranker`, with explored items pinned to `fraction` of positions."""
        item_count, lists = self.content.item_count, []
        pool = self._pools.get_or_create(rules.item_rules, self._create_pool, item_count)
        for index in range(len(queries)):
            query = queries[index : index + 1]
            history, rng = read_histories(query, ranker.repeats), _create_generator(query)
            positions = _draw_positions(query, rules.merchandising, depth, fraction, rng)
            drawn = self._draw_items(pool, history, len(positions), rng)
            items = _select_uncapped(drawn, query, rules.merchandising, len(positions))
            merchandising = _add_pins(rules.merchandising, items, positions[: len(items)])
            ranked = ranker.rank(query, rules._replace(merchandising=merchandising), depth)
            for position in np.flatnonzero(ranked.source[0] == PINNED).tolist():
                if ranked.item[0, position] in items:
                    ranked.source[0, position] = EXPLORED
            lists.append(ranked)
        if len(lists) < 2:
            return lists[0] if lists else ranker.rank(queries, rules, depth)
        return RankedLists(*map(np.concatenate, zip(*lists, strict=True)))

    @cached_property
    def _rates(self) -> ResponseRates:
        return self.estimate_rates()

    def _create_pool(self, rules: CompiledRules) -> _Pool:
        shapes, rates, eligibility = self._rates
        # The fill has the allowed items that have events or a catalogue entry.
        allowed = np.sort(rules.fill_order[rules.fill_order < len(rates)])
        weights = np.zeros(len(rates))
        weights[allowed] = eligibility[allowed] * (rules.boost[allowed] if len(rules.boost) else 1)
        means = weights * shapes / rates
        tiers = [allowed[eligibility[allowed] == weight] for weight in (1, _OLD_WEIGHT)]
        row_weights = np.sqrt(means[self.content.item_by_row]).clip(0, 1e30).astype(np.float32)
        return _Pool(weights, [(tier, means[tier].cumsum()) for tier in tiers], row_weights)

    def _draw_items(
        self, pool: _Pool, history: Histories, count: int, rng: np.random.Generator
    ) -> Int32Array:
        """Returns a sample of the pool, best first, without the query's exclusions."""
        parts, sample_size = [np.empty(0, np.int32)], max(_SAMPLE_SIZE, 2 * count)
        if not count:
            return parts[0]
        for items, totals in pool.tiers:
            if len(items) > 2 * sample_size:
                parts.append(items[totals.searchsorted(rng.random(sample_size) * totals[-1])])
                break
            parts.append(items)
        history_items = history.item[-_MAX_HISTORY_EVENTS:]
        recency = np.reciprocal(np.sqrt(np.arange(len(history_items), 0, -1, dtype=np.float32)))
        recency /= recency.sum()
        if len(history_items) and len(pool.tiers[0][0]) > 2 * sample_size:
            rows = self.content.content.find_similar_rows(
                self.content.get_rows(history_items), recency, pool.row_weights, _RETRIEVED_COUNT
            )
            parts.append(self.content.item_by_row[rows])
        items = np.array(
            sorted({*np.concatenate(parts).tolist()} - {*history.excluded_items.tolist()}), np.int32
        )
        rates = rng.standard_gamma(self._rates.shapes[items]) / self._rates.rates[items]
        matches = self.content.compute_similarities(items, history_items) ** 2 @ recency
        return items[np.argsort(-rates * (matches + _MIN_MATCH) * pool.weights[items])]


def _create_generator(query: Queries) -> np.random.Generator:
    """Anonymous requests for the current time are indistinguishable, so each has its own draw."""
    at, [user_id] = float(query.at[0]), query.user_ids
    if user_id is None and abs(time.time() - at) < _DRAW_SECONDS:
        return np.random.default_rng()
    items = query.events.item[query.start[0] : query.stop[0]]
    return np.random.default_rng(crc32(f"{user_id} {at // _DRAW_SECONDS}".encode(), len(items)))


def _draw_positions(
    query: Queries,
    merchandising: Merchandising,
    depth: int,
    fraction: float,
    rng: np.random.Generator,
) -> Int32Array:
    """Returns evenly spaced positions on this page, counted from 0 across pages.

    Pinned positions are skipped, and the fraction applies to the others.
    """
    start = len(query.served[0]) if query.served else 0
    is_free = np.ones(min(start + depth, MAX_PAGED_ITEMS), np.bool_)
    pin_positions = merchandising.pin_positions
    is_free[pin_positions[pin_positions < len(is_free)]] = False
    positions = np.flatnonzero(is_free).astype(np.int32)
    totals = np.floor(np.arange(len(positions) + 1) * fraction + rng.random())
    return positions[(totals[1:] > totals[:-1]) & (positions >= start)]


def _select_uncapped(
    items: Int32Array, query: Queries, merchandising: Merchandising, count: int
) -> list[int]:
    """Returns the first `count` of `items` that are not pinned, and that fit within the caps."""

    def get_groups(item: int) -> list[int]:
        indptr = merchandising.group_indptr
        if item >= len(indptr) - 1:
            return []
        groups: list[int] = merchandising.groups[indptr[item] : indptr[item + 1]].tolist()
        return groups

    pinned, selected = merchandising.pin_items.tolist(), list[int]()
    counts = Counter(group for item in pinned for group in get_groups(item))
    for item in set(query.served[0] if query.served else ()).difference(pinned):
        counts.update(g for g in get_groups(item) if g >= merchandising.page_group_count)
    for item in items.tolist():
        if len(selected) == count:
            break
        groups = get_groups(item)
        if item not in pinned and all(counts[g] < merchandising.group_limits[g] for g in groups):
            selected.append(item)
            counts.update(groups)
    return selected


def _add_pins(
    merchandising: Merchandising, items: list[int], positions: Int32Array
) -> Merchandising:
    all_positions = np.concatenate([merchandising.pin_positions, positions])
    all_items = np.array([*merchandising.pin_items.tolist(), *items], np.int32)
    order = np.argsort(all_positions)
    return merchandising._replace(pin_items=all_items[order], pin_positions=all_positions[order])
