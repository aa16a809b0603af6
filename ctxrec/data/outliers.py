"""Users with far more events than the rest: bots, crawlers and shared accounts."""

import numpy as np

from ctxrec.data.aggregates import count_users_by_length
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log, PartitionedLog

# An outlier has more events than both this count and this multiple of the 90th percentile.
MIN_OUTLIER_EVENTS, _OUTLIER_RATIO = 1_000, 10


def get_max_user_events(log: Log) -> int:
    """Returns the event count above which a user of this log is an outlier."""
    user_counts = np.cumsum(count_users_by_length(log))
    percentile = np.searchsorted(user_counts, int(0.9 * (user_counts[-1] - 1)), "right")
    return max(MIN_OUTLIER_EVENTS, _OUTLIER_RATIO * int(percentile))


def drop_outlier_users[L: (Interactions, PartitionedLog, Log)](log: L, max_user_events: int) -> L:
    """Removes the events of users who have more than `max_user_events`."""
    if not _has_outliers(log, max_user_events):
        return log
    return log.transform(_drop_long_histories, max_user_events)


def drop_outlier_repeats(log: Log, max_user_events: int) -> Log:
    """Keeps one event per item, the first, of users who have more than `max_user_events`."""
    if not _has_outliers(log, max_user_events):
        return log
    return log.transform(_drop_repeats, max_user_events)


def _has_outliers(log: Log, max_user_events: int) -> bool:
    return len(count_users_by_length(log)) - 1 > max_user_events


def _drop_long_histories(interactions: Interactions, max_user_events: int) -> Interactions:
    lengths = np.diff(interactions.indptr)
    return interactions.take(np.repeat(lengths <= max_user_events, lengths))


def _drop_repeats(interactions: Interactions, max_user_events: int) -> Interactions:
    indptr = interactions.indptr
    outliers = np.flatnonzero(np.diff(indptr) > max_user_events)
    if not len(outliers):
        return interactions
    mask = np.ones(len(interactions), np.bool_)
    for start, stop in zip(indptr[outliers], indptr[outliers + 1], strict=True):
        mask[start:stop] = False
        mask[start + np.unique(interactions.item[start:stop], return_index=True)[1]] = True
    return interactions.take(mask)
