"""Context factors: those derived from local time, and the events' context keys."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache, lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from ctxrec.data.categorical import MISSING, Categorical
from ctxrec.data.times import DAY, HOUR, MAX_TIMESTAMP, MIN_TIMESTAMP, QUARTER_HOUR
from ctxrec.kernels.arrays import Array, Float64Array

TIME_FACTORS = {
    "hour": [str(hour) for hour in range(24)],
    "daytime": ["morning", "forenoon", "afternoon", "evening", "night"],
    "day_of_week": ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"],
    "month": [str(month) for month in range(1, 13)],
    "season": ["spring", "summer", "autumn", "winter"],
}
RANDOM = "random"
"""The pseudo-factor that assigns events to segments at random."""
_DAYTIME_STARTS = (5, 9, 13, 18, 23)
_EPOCH_WEEKDAY = 3


def get_factor_values(
    factor: str, times: Float64Array, context: Mapping[str, Categorical], zone: ZoneInfo
) -> Categorical:
    """Returns each event's value of `factor`. A key in `context` overrides a time factor."""
    column = context.get(factor)
    if factor not in TIME_FACTORS:
        return Categorical(np.full(len(times), MISSING, np.int32), []) if column is None else column
    derived = _derive_codes(factor, to_local_hours(times, zone))
    if column is None:
        return Categorical(derived, TIME_FACTORS[factor])
    labels = list(dict.fromkeys(TIME_FACTORS[factor] + column.labels))
    codes = column.recode({label: code for code, label in enumerate(labels)}, MISSING, MISSING)
    return Categorical(np.where(codes == MISSING, derived, codes), labels)


def get_target_context(at: float, zone: ZoneInfo, overrides: Mapping[str, str]) -> dict[str, str]:
    """Returns the time factors of `at`, updated with `overrides`."""
    return {**_get_time_context(int(at // QUARTER_HOUR), zone), **overrides}


@lru_cache(maxsize=4_096)
def _get_time_context(quarter: int, zone: ZoneInfo) -> dict[str, str]:
    local = datetime.fromtimestamp(quarter * QUARTER_HOUR, zone)
    hour = (quarter * QUARTER_HOUR + _get_utc_offset(local)) // HOUR
    return {name: labels[_get_code_table(name)[hour + 24]] for name, labels in TIME_FACTORS.items()}


def to_local_hours(times: Float64Array, zone: ZoneInfo) -> Array:
    """Returns whole hours since 1970 in the local time of `zone`."""
    changes, offsets = _find_offset_changes(zone)
    shift = offsets[np.searchsorted(changes, times, "right")] if len(changes) else offsets[0]
    hours: Array = ((times + (shift + DAY)) / HOUR).astype(np.int32) - 24
    return hours


def count_by_weekday_and_hour(times: Float64Array, zone: ZoneInfo) -> Array:
    """Returns a (7, 24) count of `times` by local weekday, from Monday, and hour."""
    hours = (to_local_hours(times, zone) + _EPOCH_WEEKDAY * 24) % (7 * 24)
    return np.bincount(hours, minlength=7 * 24).reshape(7, 24)


def _derive_codes(factor: str, hours: Array) -> Array:
    codes: Array = _get_code_table(factor)[hours + 24]
    return codes.astype(np.int32)


@cache
def _get_code_table(factor: str) -> Array:
    """The code of each local hour, from 1970 to MAX_TIMESTAMP and a day either side."""
    days, hours_of_day = np.arange(-1, int(MAX_TIMESTAMP // DAY) + 2), np.arange(24)
    if factor == "hour":
        return np.tile(hours_of_day.astype(np.int8), len(days))
    if factor == "daytime":
        started_counts = np.searchsorted(_DAYTIME_STARTS, hours_of_day, "right")
        daytime = (started_counts - 1) % len(_DAYTIME_STARTS)
        return np.tile(daytime.astype(np.int8), len(days))
    month = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12
    by_day = {
        "day_of_week": (days + _EPOCH_WEEKDAY) % 7,
        "month": month,
        "season": (month - 2) % 12 // 3,
    }
    return np.repeat(by_day[factor].astype(np.int8), 24)


def _get_utc_offset(local_time: datetime) -> int:
    offset = local_time.utcoffset()
    return int(offset.total_seconds()) if offset else 0


@cache
def _find_offset_changes(zone: ZoneInfo) -> tuple[Float64Array, Float64Array]:
    """Returns the times at which the UTC offset changes, and the offsets around them."""

    def get_offset(second: int) -> int:
        return _get_utc_offset(datetime.fromtimestamp(second, zone))

    step = 5 * DAY
    changes, offsets = [], [get_offset(int(MIN_TIMESTAMP))]
    for high in range(int(MIN_TIMESTAMP) + step, int(MAX_TIMESTAMP) + step, step):
        if get_offset(high) != offsets[-1]:
            low = high - step
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if get_offset(middle) == offsets[-1] else (low, middle)
            changes.append(high)
            offsets.append(get_offset(high))
    return np.array(changes, np.float64), np.array(offsets, np.float64)
