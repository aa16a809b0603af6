"""A log's purchases, grouped into baskets."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ctxrec.data.aggregates import count_event_types
from ctxrec.data.clock import Timeline
from ctxrec.data.event_types import normalize_event_type
from ctxrec.data.events import Events
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.times import HOUR
from ctxrec.kernels.arrays import Array, BoolArray, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.sparse import find_last_entries

BASKET_GAP_SECONDS = HOUR
"""A user's purchase starts a new basket if the previous one is longer ago than this."""
# Matches a whole normalized type, so that `begin_checkout` and `view_order` are no purchases.
_PURCHASE_TYPE = re.compile(
    r"(item|product|ecommerce|completed?|placed?)?"
    r"((re)?purchased?|(re)?order(ed)?|buy|bought|sale|sold|transaction|invoice|booking)s?"
    r"(item|product|line|completed?|placed|paid)?|checkoutcompleted?"
)
# With fewer, the log is taken to be an import of untyped orders, followed by a few typed ones.
_MIN_PURCHASE_FRACTION = 0.002


def find_purchase_types(positives: Log) -> list[str]:
    """Returns the normalized types that are named like a purchase, or else of highest weight."""
    names, weights = positives.schema.event_types, positives.schema.event_type_weights
    counts, mask = count_event_types(positives), get_purchase_type_mask(positives.schema, ())
    if counts[mask].sum() <= _MIN_PURCHASE_FRACTION * len(positives):
        is_eligible = (counts > 0) & ~mask
        mask = weights == weights[is_eligible].max(initial=0)
    return sorted({normalize_event_type(names[code]) for code in np.flatnonzero(mask)})


def get_purchase_type_mask(events: Events, purchase_types: Collection[str]) -> BoolArray:
    """Returns, for each of `events.event_types`, whether it is listed or named like a purchase."""
    names = map(normalize_event_type, events.event_types)
    return np.array(
        [name in purchase_types or bool(_PURCHASE_TYPE.fullmatch(name)) for name in names]
    )


class Baskets(NamedTuple):
    """Basket b has the distinct items `item[indptr[b]:indptr[b + 1]]`. By user, then by time."""

    indptr: Int64Array
    item: Int32Array
    timestamp: Float64Array
    """(baskets,): the time of the first purchase."""
    model_time: Float64Array
    user_indptr: Int64Array
    """User u has the baskets `user_indptr[u]:user_indptr[u + 1]`."""
    item_count: int

    @classmethod
    def from_positives(
        cls,
        positives: Interactions,
        purchase_types: list[str],
        max_user_events: int,
        timeline: Timeline,
    ) -> Baskets:
        """Omits the users who have more than `max_user_events`."""
        lengths = np.diff(positives.indptr)
        mask = positives.map_event_types(get_purchase_type_mask(positives, purchase_types))
        purchases = positives.take(mask & np.repeat(lengths <= max_user_events, lengths))
        is_start = np.append(np.diff(purchases.time, prepend=-np.inf) > BASKET_GAP_SECONDS, True)
        is_start[purchases.indptr] = True
        boundaries = np.flatnonzero(is_start)
        indptr, rows = find_last_entries(boundaries, purchases.item, purchases.item_count)
        return cls(
            indptr,
            purchases.item[rows],
            purchases.time[boundaries[:-1]],
            timeline.get_model_times(purchases.time[boundaries[:-1]]),
            np.searchsorted(boundaries, purchases.indptr),
            purchases.item_count,
        )

    def expand(self, values: Array) -> Array:
        """Returns each entry's value, from `values` (baskets,)."""
        return np.repeat(values, np.diff(self.indptr))
