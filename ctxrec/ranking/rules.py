"""Compiles the catalogue, a request's filters and its candidates into arrays by item."""

from bisect import bisect_right
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import replace
from datetime import tzinfo
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import (
    BoolArray,
    CSRMatrix,
    Float64Array,
    Int32Array,
    expand_row_indices,
    lengths_to_indptr,
    pad_array,
)
from ctxrec.kernels.list_assembly import Merchandising
from ctxrec.kernels.selection import CompiledRules, filter_items
from ctxrec.ranking.catalogue_index import CATEGORY_COLUMN, Catalogue
from ctxrec.ranking.filters import NO_FILTERS, Selector
from ctxrec.ranking.merchandising import NO_MERCHANDISING, MerchandisingCompiler
from ctxrec.ranking.pins import list_active_pins
from ctxrec.ranking.popularity import Popularity
from ctxrec.ranking.queries import ItemIndex
from ctxrec.ranking.request import Request

NO_RULES = CompiledRules(np.empty(0, np.bool_), np.empty(0), np.empty(0, np.int32))
# The total array entries of the cached rules.
_MAX_CACHED_ENTRIES = 8_000_000


class RuleSet(NamedTuple):
    item_rules: CompiledRules
    merchandising: Merchandising = NO_MERCHANDISING
    unknown_ids: tuple[str, ...] = ()
    """Pinned ids that neither the model nor the catalogue has. Their indices follow the items'."""


class RuleCompiler:
    """Compiles rules for one model and one catalogue. Both are immutable, so it caches."""

    def __init__(
        self,
        items: Vocabulary,
        popularity: Popularity,
        catalogue: Catalogue,
        zone: tzinfo,
        build_vectors: Callable[[], CSRMatrix],
    ) -> None:
        """`build_vectors` returns the unit vectors by item that `diversity` compares."""
        self.catalogue, self._zone = catalogue, zone
        self.items, self._catalogue_indices = catalogue.align_with(items)
        self._catalogue_rows = np.full(len(self.items), -1)
        self._catalogue_rows[self._catalogue_indices] = np.arange(len(self._catalogue_indices))
        self._in_catalogue = self._expand_mask(catalogue.in_catalogue, default=False)
        self._merchandising_compiler = MerchandisingCompiler(
            catalogue, self._catalogue_indices, len(self.items), build_vectors
        )
        self._fills_by_category = True
        self._set_popularity(popularity)

    def without_category_fill(self) -> RuleCompiler:
        """Returns a compiler whose fill ignores the anchors' categories."""
        compiler = copy(self)
        compiler._fills_by_category = False
        return compiler

    def with_popularity(self, popularity: Popularity) -> RuleCompiler:
        """Returns a compiler whose fill follows `popularity`."""
        compiler = copy(self)
        compiler._set_popularity(popularity)
        return compiler

    def _set_popularity(self, popularity: Popularity) -> None:
        self._popularity: Float64Array = pad_array(popularity.decayed, len(self.items))
        items_with_events = popularity.order[: np.count_nonzero(popularity.total)]
        is_new = self._in_catalogue.copy()
        is_new[items_with_events] = False
        self._fill_order: Int32Array = np.concatenate(
            [items_with_events, np.flatnonzero(is_new)], dtype=np.int32
        )
        self._cache: dict[Hashable, RuleSet] = {}

    @property
    def unrestricted(self) -> RuleSet:
        """The rules that allow every item, as in an evaluation."""
        return RuleSet(NO_RULES._replace(fill_order=self._fill_order))

    def get_cache_key(self, request: Request, at: float) -> Hashable:
        """Returns a key that is equal for requests with the same rules, ignoring `candidates`."""
        parts = (
            request.filters and request.filters.model_dump_json(exclude_none=True),
            request.scenario_selector and request.scenario_selector.model_dump_json(),
            self._get_anchor_categories(request) if request.similar_to else (),
            self._list_pins(request, at),
        )
        # The cache keeps its keys, and a request's filters can be megabytes long.
        digest = blake2b(repr(parts).encode()).digest() if any(parts) else None
        return bisect_right(self.catalogue.availability_changes, at), digest

    def compile(self, request: Request, at: float) -> RuleSet:
        key = self.get_cache_key(request, at)
        if (rules := self._cache.get(key)) is None:
            if len(self._cache) * max(len(self.items), 1_000) > _MAX_CACHED_ENTRIES:
                self._cache.clear()
            rules = self._cache[key] = self._compile(request, at)
        return rules

    def restrict_to_candidates(
        self, rule_set: RuleSet, candidates: Int32Array, request: Request, item_count: int
    ) -> RuleSet:
        """Returns `rule_set` restricted to `candidates`, which may be new to the model."""
        rules, merchandising = rule_set.item_rules, rule_set.merchandising
        allowed = np.zeros(item_count + 1, np.bool_)
        allowed[candidates] = True
        if len(rules.allowed):
            allowed &= _extend_allowed(rules, item_count + 1, request)
        ranked = filter_items(rules.fill_order, allowed)
        unranked = np.setdiff1d(candidates[allowed[candidates]], ranked)
        fill_order = np.concatenate([ranked, unranked])
        return rule_set._replace(
            item_rules=rules._replace(allowed=allowed, fill_order=fill_order, has_candidates=True),
            merchandising=_filter_pins(merchandising, allowed),
        )

    def get_availability_mask(self, at: float) -> BoolArray:
        return self._expand_mask(self.catalogue.get_availability_mask(at), default=True)

    def _compile(self, request: Request, at: float) -> RuleSet:
        if anchor_categories := self._get_anchor_categories(request):
            rule_set = self.compile(replace(request, similar_to=()), at)
            return rule_set._replace(
                item_rules=self._prioritize_categories(rule_set.item_rules, anchor_categories)
            )
        rules = self._compile_item_rules(request, at)
        merchandising = self._merchandising_compiler.compile(request.filters or NO_FILTERS)
        item_index = ItemIndex(self.items)
        if pins := self._list_pins(request, at):
            positions, item_ids = zip(*pins, strict=True)
            merchandising = merchandising._replace(
                pin_items=item_index.get_indices(item_ids),
                pin_positions=np.array(positions, np.int32) - 1,
            )
            if len(rules.allowed):
                allowed = _extend_allowed(rules, len(item_index), request)
                merchandising = _filter_pins(merchandising, allowed)
        rules = rules._replace(may_skip_items=merchandising is not NO_MERCHANDISING)
        return RuleSet(rules, merchandising, tuple(item_index.unknown))

    def _list_pins(self, request: Request, at: float) -> tuple[tuple[int, str], ...]:
        pins = request.filters and request.filters.pins
        return list_active_pins(pins, at, self._zone) if pins else ()

    def _compile_item_rules(self, request: Request, at: float) -> CompiledRules:
        filters, rules = request.filters or NO_FILTERS, NO_RULES
        catalogue_mask, fill_order = self.catalogue.get_availability_mask(at), self._fill_order
        for selector in (filters, request.scenario_selector):
            if selector and (mask := self.catalogue.match(selector)) is not None:
                catalogue_mask &= mask
        allowed = self._expand_mask(catalogue_mask, default=not _requires_catalogue(request))
        if _requires_catalogue(request) or not allowed.all():
            # Padded by one entry, because an empty mask means no rule.
            rules = rules._replace(allowed=pad_array(allowed, len(allowed) + 1))
            fill_order = filter_items(fill_order, allowed)
        if filters.boosts:
            boost = np.ones(len(self.items))
            for rule in filters.boosts:
                mask = self._match(rule)
                boost[slice(None) if mask is None else mask] *= rule.factor
            rules = rules._replace(boost=boost)
            order = np.lexsort((-boost[fill_order], -(self._popularity * boost)[fill_order]))
            fill_order = fill_order[order]
        return rules._replace(fill_order=fill_order)

    def _prioritize_categories(
        self, rules: CompiledRules, categories: tuple[int, ...]
    ) -> CompiledRules:
        """Moves the items of the anchors' `categories` to the front of the fill."""
        in_categories = np.zeros(len(self.items), np.bool_)
        for category in categories:
            in_categories[self._items_by_category.get_row(category)[0]] = True
        parts = [filter_items(rules.fill_order, mask) for mask in (in_categories, ~in_categories)]
        return rules._replace(fill_order=np.concatenate(parts))

    def _match(self, selector: Selector) -> BoolArray | None:
        mask = self.catalogue.match(selector)
        return None if mask is None else self._expand_mask(mask, default=False)

    def _expand_mask(self, catalogue_mask: BoolArray, default: bool) -> BoolArray:
        """Converts a mask over the catalogue into one over all items, with `default` elsewhere."""
        return np.append(catalogue_mask, default).take(self._catalogue_rows)

    @cached_property
    def _categories(self) -> CSRMatrix:
        return self.catalogue.get_value_matrix(
            CATEGORY_COLUMN, self._catalogue_indices, len(self.items)
        )

    @cached_property
    def _items_by_category(self) -> CSRMatrix:
        """Each category's items."""
        indptr, category, no_values = self._categories
        members = expand_row_indices(indptr)[np.argsort(category, kind="stable")]
        return CSRMatrix(lengths_to_indptr(np.bincount(category)), members, no_values)

    def _get_anchor_categories(self, request: Request) -> tuple[int, ...]:
        if not self._fills_by_category:
            return ()
        index = self.items.index
        rows = [
            self._categories.get_row(index[id_])[0] for id_ in request.similar_to if id_ in index
        ]
        return tuple(sorted({category for row in rows for category in row.tolist()}))


def _extend_allowed(rules: CompiledRules, length: int, request: Request) -> BoolArray:
    """Returns `rules.allowed` with entries for the items that only `request` has."""
    return pad_array(rules.allowed[:-1], length, not _requires_catalogue(request))


def _filter_pins(merchandising: Merchandising, allowed: BoolArray) -> Merchandising:
    mask = allowed[merchandising.pin_items]
    return merchandising._replace(
        pin_items=merchandising.pin_items[mask], pin_positions=merchandising.pin_positions[mask]
    )


def _requires_catalogue(request: Request) -> bool:
    """Returns whether only catalogue items can pass the request's filters."""
    selectors = request.filters, request.scenario_selector
    return any(selector and (selector.categories or selector.where) for selector in selectors)
