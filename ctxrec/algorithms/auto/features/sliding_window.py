"""A window of the newest events, as a named tuple of columns that includes `time`."""

from typing import Any, NamedTuple

import numpy as np

from ctxrec.data.aggregates import get_mean_weight
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log, concatenate
from ctxrec.kernels.arrays import Array, Float64Array

HALF_LIVES = 1 / 5, 1 / 25
"""Of slow and fast decay, as fractions of the window's events."""
_FRACTION, _MIN_EVENTS, _MAX_EVENTS = 0.15, 2_000, 50_000


class NewestEvents(NamedTuple):
    """The newest `capacity` events of a log."""

    interactions: Interactions
    rows: Array
    """In time order."""
    time: Float64Array
    """Of `rows`, capped at the current time."""
    mean_weight: float
    """Of the whole log."""
    capacity: int

    @classmethod
    def select(cls, log: Log, capacity: int | None = None) -> NewestEvents:
        """By default, `capacity` follows the size of `log`."""
        capacity = capacity or int(np.clip(_FRACTION * len(log), _MIN_EVENTS, _MAX_EVENTS))
        now = log.newest_timestamp
        parts: list[Interactions] = []
        for part in log.partitions.collect(_take_newest, capacity, now):
            parts = [_take_newest(concatenate([*parts, part]), capacity, now)] if parts else [part]
        [newest] = parts
        rows = _find_newest_rows(newest, capacity, now)
        return cls(newest, rows, np.minimum(newest.time[rows], now), get_mean_weight(log), capacity)


def _take_newest(interactions: Interactions, count: int, now: float) -> Interactions:
    newest = interactions.take(np.sort(_find_newest_rows(interactions, count, now)))
    return newest.take_users(np.flatnonzero(np.diff(newest.indptr)))


def _find_newest_rows(interactions: Interactions, count: int, now: float) -> Array:
    time = np.minimum(interactions.time, now)
    rows: Array = np.arange(len(time))
    if len(time) > count:
        rows = np.flatnonzero(time >= np.partition(time, -count)[-count])
    return rows[np.argsort(time[rows], kind="stable")][-count:]


def advance_window[Window: Any](window: Window, events: Window, capacity: int) -> Window:
    """Returns the newest `capacity` events of both, in time order."""
    rows = np.argsort(np.r_[window.time, events.time], kind="stable")[-capacity:]
    columns = (np.concatenate(pair)[rows] for pair in zip(window, events, strict=True))
    advanced: Window = window._make(columns)
    return advanced
