"""Counts and order statistics of a log, combined from its partitions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from ctxrec.data.categorical import Categorical
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import Array, Float64Array, Int64Array, pad_array
from ctxrec.kernels.sorting import count_codes

SAMPLE_EVENTS = 1_000_000
"""A statistic that is not a sum, such as a quantile, is estimated from this many events."""
MAX_COUNTED_VALUES = 10_000
"""Enough of a partition's most frequent values to find the log's, unless the key is id-like."""


class ValueCounts(NamedTuple):
    labels: list[str]
    counts: Int64Array

    @classmethod
    def from_column(cls, column: Categorical, limit: int | None = None) -> ValueCounts:
        """Keeps the `limit` most frequent values."""
        counts = column.count_labels()
        if limit is None or len(counts) <= limit:
            return cls(column.labels, counts)
        codes = np.sort(np.argsort(-counts, kind="stable")[:limit])
        return cls([column.labels[code] for code in codes], counts[codes])

    @classmethod
    def merge(cls, parts: Iterable[ValueCounts], first_labels: Sequence[str]) -> ValueCounts:
        """The labels are `first_labels`, then the others in sorted order."""
        totals: Counter[str] = Counter()
        for labels, counts in parts:
            totals.update(dict(zip(labels, counts.tolist(), strict=True)))
        labels = list(dict.fromkeys([*first_labels, *sorted(totals)]))
        return cls(labels, np.array([totals[label] for label in labels], np.int64))

    @property
    def used_labels(self) -> list[str]:
        return list(compress(self.labels, self.counts))


def count_values(log: Log, factor: str, limit: int | None = MAX_COUNTED_VALUES) -> ValueCounts:
    """Counts the events by their value of `factor`, with `limit` values from each partition."""
    parts = log.partitions.collect(_count_values, factor, limit)
    return ValueCounts.merge(parts, TIME_FACTORS.get(factor, ()))


def count_items(log: Log) -> Int64Array:
    """Returns (items,): the number of events on each item."""
    return log.partitions.sum(_count_items)


def count_event_types(log: Log) -> Int64Array:
    """Returns the number of events of each of `event_types`."""
    return log.partitions.sum(_count_event_types)


def count_users_by_length(log: Log) -> Int64Array:
    """Returns the number of users who have 0, 1, 2... events. The first entry is always 0."""
    totals = np.zeros(1, np.int64)
    for counts in log.partitions.collect(_count_users_by_length):
        totals = pad_array(totals, len(counts)) + pad_array(counts, len(totals))
    totals[0] = 0
    return totals


def get_mean_weight(log: Log) -> float:
    """Returns the mean weight of the events; 1 if there are none."""
    return float(count_event_types(log) @ log.schema.event_type_weights / len(log)) if log else 1


def find_min_timestamp(log: Log) -> float:
    """Returns the time of the oldest event; 0 if there is none."""
    return min(log.partitions.collect(_find_min_timestamp, log.max_timestamp))


def find_newest_times(log: Log, count: int) -> Float64Array:
    """Returns the times of the newest `count` events, newest first."""
    times = np.empty(0)
    for part_times in log.partitions.collect(_find_newest_times, count):
        times = np.sort(np.r_[times, part_times])[::-1][:count]
    return times


def _count_values(part: Interactions, factor: str, limit: int | None) -> ValueCounts:
    return ValueCounts.from_column(part.get_factor(factor), limit)


def _count_items(part: Interactions) -> Int64Array:
    return count_codes(part.item, part.item_count)


def _count_event_types(part: Interactions) -> Array:
    counts = np.empty(0, np.int64) if part.event_type is None else part.event_type.count_labels()
    return np.append(counts, len(part) - counts.sum())


def _count_users_by_length(part: Interactions) -> Array:
    return np.bincount(np.diff(part.indptr))


def _find_min_timestamp(part: Interactions, default: float) -> float:
    return float(part.time.min(initial=default))


def _find_newest_times(part: Interactions, count: int) -> Float64Array:
    return np.partition(part.time, -count)[-count:] if len(part) > count else part.time
