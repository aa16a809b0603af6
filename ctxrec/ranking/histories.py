"""Each query's positive interactions to score from, and the items to exclude."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ctxrec.config import RepeatAfter, Repeats
from ctxrec.data.event_types import (
    CART_REMOVAL_TYPES,
    get_by_event_type,
    normalize_event_type,
    normalize_event_types,
)
from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import BoolArray, Float64Array, Int32Array, Int64Array, lengths_to_indptr
from ctxrec.kernels.selection import find_excluded_items
from ctxrec.ranking.queries import Queries

_WILDCARD_TYPE = "*"
_NO_OFFSETS, _NO_ITEMS = np.zeros(1, np.int64), np.empty(0, np.int32)


@dataclass(eq=False, slots=True)
class Histories:
    """Query q's positive interactions are entries `indptr[q]:indptr[q + 1]`, oldest first."""

    queries: Queries
    indptr: Int64Array
    row: Int32Array
    """Each entry's row in `queries.events`."""
    item: Int32Array
    """May exceed the model's tables, for an item that is newer than the fit."""
    time: Float64Array
    weight: Float64Array
    excluded_indptr: Int64Array
    excluded_items: Int32Array

    def __len__(self) -> int:
        return len(self.queries)

    @property
    def item_count(self) -> int:
        return self.queries.events.item_count

    def slice_queries(self, start: int, stop: int) -> Histories:
        """Returns queries `start:stop`, without copying their entries."""
        if start == 0 and stop >= len(self):
            return self
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return Histories(
            self.queries[start:stop],
            indptr - indptr[0],
            self.row[entries],
            self.item[entries],
            self.time[entries],
            self.weight[entries],
            self.excluded_indptr[start : stop + 1],
            self.excluded_items,
        )

    def filter_entries(self, mask: BoolArray) -> Histories:
        """Returns the histories with only the entries in `mask`. Exclusions are unchanged."""
        entries = np.flatnonzero(mask)
        return replace(
            self,
            indptr=np.searchsorted(entries, self.indptr),
            row=self.row[entries],
            item=self.item[entries],
            time=self.time[entries],
            weight=self.weight[entries],
        )


def read_histories(queries: Queries, repeats: Repeats) -> Histories:
    """Splits the events of `queries` into positive interactions and exclusions."""
    events = queries.events
    start = queries.start if queries.anchor_start is None else queries.anchor_start
    indptr, row = events.find_positive_rows(start, queries.stop)
    item, time = events.item.take(row), events.time.take(row)
    exclusions = find_exclusions(queries, repeats)
    return Histories(queries, indptr, row, item, time, events.get_weights(row), *exclusions)


def flatten_item_lists(lists: Sequence[Sequence[int]] | None) -> tuple[Int64Array, Int32Array]:
    """Returns (indptr, items). For None, `indptr` has no rows."""
    if lists is None:
        return _NO_OFFSETS, _NO_ITEMS
    items = np.fromiter(chain.from_iterable(lists), np.int32)
    return lengths_to_indptr([len(row) for row in lists]), items


def find_exclusions(queries: Queries, repeats: Repeats) -> tuple[Int64Array, Int32Array]:
    """Returns (indptr, items): the items that each query's request or history excludes."""
    events = queries.events
    exclusion_seconds = np.array(
        [_get_exclusion_seconds(event_type, queries, repeats) for event_type in events.event_types]
    )
    return find_excluded_items(
        queries.start,
        queries.stop,
        queries.at,
        events.item,
        events.time,
        events.event_type_codes,
        exclusion_seconds,
        *flatten_item_lists(queries.excluded),
    )


def _get_exclusion_seconds(event_type: str, queries: Queries, repeats: Repeats) -> float:
    """Returns for how long an event of `event_type` excludes its item from the user's lists."""
    settings, normalized = queries.events.settings, normalize_event_type(event_type)
    if normalized in settings.get_negative_types():
        return np.inf
    if queries.exclude_event_types is not None:
        return np.inf if normalized in normalize_event_types(queries.exclude_event_types) else 0.0
    rule: bool | RepeatAfter = (
        repeats if isinstance(repeats, bool) else repeats.get(_WILDCARD_TYPE, False)
    )
    is_cart_removal = normalized in CART_REMOVAL_TYPES and not settings.get_weight(event_type)
    if is_cart_removal or settings.is_impression(event_type):
        rule = True
    if not isinstance(repeats, bool):
        rule = get_by_event_type(repeats, event_type, rule)
    if isinstance(rule, RepeatAfter):
        return rule.after_days * DAY
    return 0.0 if rule else np.inf
