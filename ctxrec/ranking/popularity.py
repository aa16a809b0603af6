"""Item popularity: the order of the fill, and the scores of the `popular` model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ctxrec.data.clock import Clock
from ctxrec.data.interactions import Interactions
from ctxrec.data.outliers import drop_outlier_repeats, get_max_user_events
from ctxrec.data.partitioned import Log
from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array, pad_array
from ctxrec.kernels.sorting import count_codes


@dataclass(frozen=True, eq=False)
class Popularity:
    total: Float64Array
    """Each item's summed weight."""
    decayed: Float64Array
    """The same, decayed to `clock.end_timestamp`; equal to `total` without a half-life."""
    clock: Clock
    max_user_events: int
    """A user with more events counts once for each item."""

    @classmethod
    def fit(cls, positives: Log, half_life_days: float | None) -> Popularity:
        empty = cls(np.empty(0), np.empty(0), Clock.start(0.0), get_max_user_events(positives))
        return empty.partial_fit(positives, half_life_days)

    def partial_fit(self, positives: Log, half_life_days: float | None) -> Popularity:
        item_count = positives.item_count
        positives = drop_outlier_repeats(positives, self.max_user_events)
        total = pad_array(self.total, item_count) + positives.partitions.sum(_sum_weights)
        if half_life_days is None:
            return replace(self, total=total, decayed=total)
        clock, half_life = self.clock.advance(positives).clock, half_life_days * DAY
        elapsed_seconds = max(clock.end_timestamp - self.clock.end_timestamp, 0)
        previous = pad_array(self.decayed, item_count) * np.exp2(-elapsed_seconds / half_life)
        added = positives.partitions.sum(_sum_decayed_weights, clock.end_timestamp, half_life)
        return replace(self, total=total, decayed=previous + added, clock=clock)

    @cached_property
    def order(self) -> Int32Array:
        """Every item, most popular first; those with no weight come last."""
        keys = (-self.total,) if self.decayed is self.total else (-self.total, -self.decayed)
        return np.lexsort(keys).astype(np.int32)


def _sum_weights(part: Interactions) -> Array:
    if part.event_type is None:
        totals: Array = count_codes(part.item, part.item_count) * part.event_type_weights[-1]
        return totals
    return np.bincount(part.item, part.get_weights(), part.item_count)


def _sum_decayed_weights(part: Interactions, end_timestamp: float, half_life: float) -> Array:
    decay = np.exp2(np.minimum(part.time - end_timestamp, 0) / half_life)
    return np.bincount(part.item, part.get_weights() * decay, part.item_count)
