"""Timestamps: float Unix seconds, exact to the microsecond."""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from ctxrec.data.strings import to_string
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import Array, Float64Array

HOUR = 3_600
DAY = 86_400
QUARTER_HOUR = 900
"""UTC offsets, and the times of their transitions, are multiples of this."""
MIN_TIMESTAMP = 0.0
MAX_TIMESTAMP = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
MIN_MILLISECOND_TIMESTAMP = 1e11
_MAX_CONVERTIBLE_SECONDS = 1e10
COMPACT_DATE = r"^((?:19[7-9]|20\d)\d)(0[1-9]|1[0-2])([0-3]\d)"
COMPACT_TIME = COMPACT_DATE + r"(([0-2]\d)([0-5]\d){1,2})?$"
"""`20240315`, `202403151930` or `20240315193000`: a calendar time, not a Unix time."""
_COMPACT_TIME = re.compile(COMPACT_TIME)

Time = str | float | datetime | date


def parse_time(value: Time, zone: tzinfo) -> float:
    """Returns the Unix seconds of ISO 8601 text, a date, or Unix time in s, ms, µs or ns.

    A value without an offset is in `zone`. Raises InputError outside the years 1970 to 2200.
    """
    try:
        seconds = _to_seconds(value, zone)
    except ValueError, TypeError, OverflowError:
        raise InputError(
            f"{value!r:.64} is not a time: use ISO 8601, or Unix time in s, ms, µs or ns"
        ) from None
    if not MIN_TIMESTAMP <= seconds < MAX_TIMESTAMP:
        raise InputError(f"{value!r:.64} is not a time between the years 1970 and 2200")
    return seconds if seconds.is_integer() else round(seconds * 1e6) / 1e6


def _to_seconds(value: object, zone: tzinfo) -> float:
    if isinstance(value, str):
        text = value.strip()
        value = float(text) if "-" not in text[1:] and "T" not in text else _parse_iso(text)
    if isinstance(value, int | float | Real) and not isinstance(value, bool):
        number = float(value)
        if not number.is_integer() or not _COMPACT_TIME.match(digits := str(int(number))):
            return scale_to_seconds(number)
        value = _parse_iso(f"{digits[:8]}T{digits[8:] or '00'}")
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=zone)).timestamp()
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=zone).timestamp()
    raise TypeError


def scale_to_seconds[T: (float, Float64Array)](unix_time: T) -> T:
    """Infers the unit of a Unix time, from seconds to nanoseconds, from its magnitude."""
    for _unit in ("milliseconds", "microseconds", "nanoseconds"):
        unix_time = unix_time / (1.0 + 999.0 * (unix_time >= MIN_MILLISECOND_TIMESTAMP))
    return unix_time


def _parse_iso(text: str) -> datetime:
    return datetime.fromisoformat(text.upper())


def parse_times(values: ArrayLike, zone: tzinfo) -> Float64Array:
    """`parse_time` over a column; numbers and datetimes are read without a Python loop."""
    dtype = getattr(values, "type", None) or getattr(values, "dtype", None)
    if getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None):
        # Arrow, pandas and Polars convert zone-aware times to NumPy in UTC.
        values, zone = np.asarray(values, "datetime64[us]"), UTC
    column = np.asarray(values)
    if column.dtype.kind == "M":
        return _parse_datetime64(column, zone)
    if column.dtype.kind not in "iuf" or _are_compact_times(column):
        return np.array(
            [_parse_row(*entry, zone) for entry in enumerate(column.tolist())], np.float64
        )
    seconds = column.astype(np.float64)
    if len(seconds) and not MIN_TIMESTAMP <= seconds.min() <= seconds.max() < MAX_TIMESTAMP:
        seconds = scale_to_seconds(seconds)
        _check_range(seconds, column)
    return seconds


def _are_compact_times(numbers: Array) -> bool:
    """Whether every value has the form of COMPACT_TIME, which some Unix times have by chance."""
    return len(numbers) > 0 and all(_COMPACT_TIME.match(to_string(n.item()) or "") for n in numbers)


def _parse_row(row: int, value: Time, zone: tzinfo) -> float:
    try:
        return parse_time(value, zone)
    except InputError as error:
        raise InputError(f"timestamps: row {row}: {error}") from None


def _parse_datetime64(column: Array, zone: tzinfo) -> Float64Array:
    seconds: Float64Array = (column - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    _check_range(seconds, column)
    seconds = wall_clock_to_utc(seconds, zone)
    _check_range(seconds, column)
    return seconds


def wall_clock_to_utc(local_seconds: Float64Array, zone: tzinfo) -> Float64Array:
    """Converts seconds since 1970 on the wall clock of `zone` to Unix seconds. NaN stays NaN.

    As in `parse_time`, a skipped or repeated local time takes the offset before the transition.
    """
    if zone.utcoffset(None) == timedelta():
        return local_seconds

    def get_offsets(seconds: Array) -> Float64Array:
        times = (datetime(1970, 1, 1) + timedelta(seconds=value) for value in seconds.tolist())
        return np.array([(zone.utcoffset(time) or timedelta()).total_seconds() for time in times])

    in_range = np.where(np.abs(local_seconds) < _MAX_CONVERTIBLE_SECONDS, local_seconds, 0)
    days, day_indices = np.unique(in_range // DAY, return_inverse=True)
    start_offsets, end_offsets = get_offsets(days * DAY), get_offsets(days * DAY + DAY - 1)
    offsets = start_offsets[day_indices]
    # Only the rows on a day with a transition need a lookup of their own.
    transition_mask = (start_offsets != end_offsets)[day_indices]
    offsets[transition_mask] = get_offsets(in_range[transition_mask])
    seconds: Float64Array = local_seconds - offsets
    return seconds


def _check_range(seconds: Float64Array, column: Array) -> None:
    for row in np.flatnonzero(~((seconds >= MIN_TIMESTAMP) & (seconds < MAX_TIMESTAMP)))[:1]:
        raise InputError(f"timestamps: row {row}: {column[row]} is not a time from 1970 to 2200")


def format_time(seconds: float) -> str:
    """Returns Unix `seconds` as ISO 8601 text in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
