"""The statistics by item that each update refreshes, and the scores of `trending`."""

from typing import NamedTuple

import numpy as np

from ctxrec.data.clock import Clock, Timeline
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.times import DAY, HOUR
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array, pad_array
from ctxrec.kernels.sparse import find_last_entries

# Half-lives, as fractions of the log's time span.
_RECENT_FRACTION, _BASELINE_FRACTION = 0.02, 0.3
_MAX_RECENT_HALF_LIFE = 7 * DAY
_GROWTH_PSEUDO_COUNT = 2


def get_half_lives(timeline: Timeline) -> Float64Array:
    """Returns the recent and the baseline half-life in seconds."""
    [start] = timeline.get_model_times(timeline.timestamps[:1])
    span = max(timeline.clock.time - start, HOUR)
    recent = min(_RECENT_FRACTION * span, _MAX_RECENT_HALF_LIFE)
    return np.array([recent, _BASELINE_FRACTION * span])


def sum_decayed(
    items: Int32Array, weights: Array | float, ages: Array, half_lives: Array, item_count: int
) -> Float64Array:
    """Returns (half-lives, items): the sums of weight * 0.5^(age / half-life)."""
    return np.array(
        [np.bincount(items, weights * np.exp2(-ages / each), item_count) for each in half_lives],
        np.float64,
    )


def compute_growth(counts: Float64Array) -> Float64Array:
    """Returns each item's recent count over the one expected from its share of the baseline."""
    recent, baseline = counts
    expected = baseline * (recent.sum() / max(baseline.sum(), 1e-300))
    growth: Float64Array = (recent + _GROWTH_PSEUDO_COUNT) / (expected + _GROWTH_PSEUDO_COUNT)
    return growth


class Trends(NamedTuple):
    """Stored by position."""

    clock: Clock
    half_lives: Float64Array
    counts: Float64Array
    """(half-lives, items): the decayed weight of each user's newest event, in model time."""
    first_timestamps: Float64Array
    """Infinite for an item with no positive event."""

    @classmethod
    def fit(cls, positives: Log, timeline: Timeline) -> Trends:
        empty = cls(timeline.clock, get_half_lives(timeline), np.empty((2, 0)), np.empty(0))
        return empty._add_events(positives, timeline)

    def partial_fit(self, positives: Interactions) -> Trends:
        if not self.counts.any():
            return Trends.fit(positives, Clock.fit(positives))
        return self._add_events(positives, self.clock.advance(positives))

    def _add_events(self, positives: Log, timeline: Timeline) -> Trends:
        decay = np.exp2((self.clock.time - timeline.clock.time) / self.half_lives)
        counts = np.zeros((len(decay), positives.item_count))
        counts[:, : self.counts.shape[1]] = self.counts * decay[:, None]
        first_timestamps = pad_array(self.first_timestamps, positives.item_count, np.inf)
        parts = positives.partitions.collect(_count_events, timeline, self.half_lives)
        for part_counts, part_timestamps in parts:
            counts += part_counts
            first_timestamps = np.minimum(first_timestamps, part_timestamps)
        return Trends(timeline.clock, self.half_lives, counts, first_timestamps)

    def compute_scores(self) -> Float64Array:
        """score = recent count * sqrt(growth); positive for every item that has an event."""
        scores = self.counts[0] * np.sqrt(compute_growth(self.counts))
        return np.where(np.isfinite(self.first_timestamps), scores.clip(1e-300), 0)


def _count_events(
    part: Interactions, timeline: Timeline, half_lives: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Returns one partition's `Trends.counts` and `Trends.first_timestamps`."""
    rows = find_last_entries(part.indptr, part.item, part.item_count)[1]
    ages = timeline.clock.time - timeline.get_model_times(part.time[rows])
    first_timestamps = np.full(part.item_count, np.inf)
    np.minimum.at(first_timestamps, part.item, part.time)
    counts = sum_decayed(part.item[rows], part.get_weights(rows), ages, half_lives, part.item_count)
    return counts, first_timestamps
