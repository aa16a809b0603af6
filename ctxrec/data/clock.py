"""Model time: a clock that follows the bulk of a log's activity rather than its newest event.

Each event lets the clock advance by at most `max_step` seconds, a few times the log's usual
interval between events. In ordinary traffic, model time is therefore wall time. After a gap it
lags. Once `resync_activity` has arrived without the clock catching up, the lag is skipped, so that
the gap takes no model time.
"""

from typing import NamedTuple

import numpy as np

from ctxrec.data.aggregates import count_users_by_length
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.times import HOUR
from ctxrec.kernels.arrays import Float64Array
from ctxrec.kernels.jit import kernel

# Traffic down to 1 / MAX_SPEED of the usual rate keeps the clock on wall time.
MAX_SPEED = 4
# The fraction of a log's activity that confirms new traffic after a gap.
RESYNC_FRACTION = 0.01
# A lag of up to this many users' activity is ordinary variation.
_LAG_TOLERANCE_USERS = 10
# In a larger log, the clock advances by groups of consecutive events.
_MAX_STEPS = 2**20
_ROUNDING_ERROR_SECONDS = 1e-6


class Clock(NamedTuple):
    """Stored by position. Activity is counted in events, at most `max_user_activity` a user."""

    max_step: float
    resync_activity: float
    max_user_activity: float
    time: float
    """The current model time."""
    pending_activity: float
    """The activity since the clock was last on wall time."""
    newest_timestamp: float
    knots: Float64Array
    offsets: Float64Array
    """Wall time minus model time at each of the wall times `knots`; linear between them."""

    @classmethod
    def start(
        cls,
        timestamp: float,
        duration: float = 0,
        activity: float = 0,
        max_user_activity: float = 1,
    ) -> Clock:
        """A clock at `timestamp`, for a log that has `activity` in `duration` seconds."""
        max_step = MAX_SPEED * duration / max(activity, 1)
        limits = max_step, RESYNC_FRACTION * activity, float(max_user_activity)
        return cls(*limits, timestamp, 0.0, timestamp, np.array([timestamp]), np.zeros(1))

    @classmethod
    def fit(cls, log: Log) -> Timeline:
        """Returns the clock after all events, with their model times."""
        if not len(log):
            return Timeline.create(cls.start(0.0), np.empty(0), np.empty(0))
        max_user_activity = len(log) / int(count_users_by_length(log).sum())
        timestamps, activity = _sort_activity(log, max_user_activity)
        # The median over tenths of the activity is unaffected by a gap.
        total = np.cumsum(activity)
        deciles = timestamps[np.searchsorted(total[:-1], total[-1] * np.linspace(0, 1, 11))]
        durations = np.diff(np.unique(deciles))
        duration = float(np.median(durations)) * len(durations) if len(durations) else 0
        clock = cls.start(
            float(timestamps[0]), max(duration, HOUR), float(total[-1]), max_user_activity
        )
        del total
        return clock._advance_sorted(timestamps, activity)

    def advance(self, log: Log) -> Timeline:
        """Returns the clock after these further events, with their model times."""
        if not self.resync_activity:  # no events so far, so no usual rate
            return Clock.fit(log)
        return self._advance_sorted(*_sort_activity(log, self.max_user_activity))

    def to_model_time(self, timestamps: Float64Array) -> Float64Array:
        model_times: Float64Array = timestamps - np.interp(timestamps, self.knots, self.offsets)
        return model_times

    @property
    def end_timestamp(self) -> float:
        """The wall time at which the log ends: its newest event, unless that follows a gap."""
        timestamp = self.time + float(self.offsets[-1])
        tolerance = _LAG_TOLERANCE_USERS * self.max_user_activity * self.max_step / MAX_SPEED
        is_lagging = self.newest_timestamp - timestamp > tolerance
        return timestamp if is_lagging else self.newest_timestamp

    def _advance_sorted(self, timestamps: Float64Array, activity: Float64Array) -> Timeline:
        targets, model_times = self.to_model_time(timestamps), np.empty(len(timestamps))
        time, pending_activity, skips = _advance_clock(
            targets,
            activity,
            self.max_step,
            self.resync_activity,
            self.time,
            self.pending_activity,
            model_times,
        )
        # Each skip gives two knots: the model time at which it happens, before and after it.
        offsets = np.repeat(self.offsets[-1] + np.r_[0, np.cumsum(skips[:, 1])], 2)[1:-1]
        clock = self._replace(
            time=time,
            pending_activity=pending_activity,
            newest_timestamp=float(timestamps[-1:].max(initial=self.newest_timestamp)),
            knots=np.r_[self.knots, np.repeat(skips[:, 0], 2) + offsets],
            offsets=np.r_[self.offsets, offsets],
        )
        return Timeline.create(clock, timestamps, model_times)


class Timeline(NamedTuple):
    """The model times of the events that `clock` last advanced over."""

    clock: Clock
    timestamps: Float64Array
    lags: Float64Array
    """Wall time minus model time at each of `timestamps`; linear between them."""

    @classmethod
    def create(cls, clock: Clock, timestamps: Float64Array, model_times: Float64Array) -> Timeline:
        """Keeps only the points at which the lag changes."""
        if not len(timestamps):
            return cls(clock, np.array([clock.newest_timestamp]), np.zeros(1))
        lags = timestamps - model_times
        is_change = np.r_[True, np.abs(np.diff(lags)) > _ROUNDING_ERROR_SECONDS, True]
        mask = is_change[:-1] | is_change[1:]
        return cls(clock, timestamps[mask], lags[mask])

    def get_model_times(self, timestamps: Float64Array) -> Float64Array:
        model_times: Float64Array = np.minimum(timestamps, self.timestamps[-1])
        model_times -= np.interp(model_times, self.timestamps, self.lags)
        return model_times.clip(max=self.clock.time, out=model_times)


def find_end_timestamp(log: Log) -> float:
    """Returns the time of the newest event, not counting a few stray ones after a gap."""
    return Clock.fit(log).clock.end_timestamp


def drop_stray_events(log: Log) -> Log:
    """Removes the events after `find_end_timestamp`."""
    end_timestamp = find_end_timestamp(log)
    if end_timestamp == log.newest_timestamp:
        return log
    return log.transform(Interactions.take_until, end_timestamp)


def _sort_activity(log: Log, max_user_activity: float) -> tuple[Float64Array, Float64Array]:
    """Returns ascending timestamps, and the activity at each."""
    arguments = max_user_activity, log.newest_timestamp, len(log) // _MAX_STEPS + 1
    parts = log.partitions.collect(_sort_partition_activity, *arguments)
    timestamps, activity = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(timestamps, kind="stable") if len(log.partitions) > 1 else slice(None)
    return timestamps[order], activity[order]


def _sort_partition_activity(
    part: Interactions, max_user_activity: float, newest_timestamp: float, group_size: int
) -> tuple[Float64Array, Float64Array]:
    lengths, order = np.diff(part.indptr), np.argsort(part.time)
    activity = np.repeat(max_user_activity / np.maximum(lengths, max_user_activity), lengths)[order]
    if group_size > 1 and len(part):
        # The newest event is a group of its own.
        starts = np.append(np.arange(0, len(part) - 1, group_size), len(part) - 1)
        order, activity = order[starts], np.add.reduceat(activity, starts)
    return np.minimum(part.time[order], newest_timestamp), activity


@kernel
def _advance_clock(
    targets: Float64Array,
    activity: Float64Array,
    max_step: float,
    resync_activity: float,
    time: float,
    pending_activity: float,
    model_times: Float64Array,
) -> tuple[float, float, Float64Array]:
    """time = min(target, time + max_step * activity), once for each distinct ascending target.

    A lag too long to catch up scales the step by `pending_activity / resync_activity`.
    Writes `model_times`. Returns the new `time` and `pending_activity`, and the skips as
    rows of (model time, seconds skipped).
    """
    skips = np.empty((int((pending_activity + activity.sum()) / resync_activity) + 2, 2))
    skip_count, skipped_seconds, start = 0, 0.0, 0
    while start < len(targets):
        stop, step_activity = start, 0.0
        while stop < len(targets) and targets[stop] == targets[start]:
            step_activity += activity[stop]
            stop += 1
        target = targets[start] - skipped_seconds
        if target > time:
            step = max_step * step_activity
            if target - time > max_step * resync_activity:
                step *= min((pending_activity + step_activity) / resync_activity, 1)
            time = min(target, time + step)
            pending_activity = pending_activity + step_activity if time < target else 0.0
            if pending_activity >= resync_activity:
                skips[skip_count, 0], skips[skip_count, 1] = time, target - time
                skipped_seconds += target - time
                skip_count, pending_activity = skip_count + 1, 0.0
        for index in range(start, stop):
            model_times[index] = min(target, time)
        start = stop
    return time, pending_activity, skips[:skip_count]
