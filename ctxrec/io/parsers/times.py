"""Parses a column of times, in any common format, to Unix seconds."""

import re
from collections.abc import Callable, Iterable, Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.times import (
    COMPACT_DATE,
    COMPACT_TIME,
    DAY,
    HOUR,
    scale_to_seconds,
    wall_clock_to_utc,
)
from ctxrec.io.options import DateOrder
from ctxrec.io.parsers.dates import AmbiguousDatesError, infer_date_order, parse_date
from ctxrec.io.parsers.numbers import parse_numbers, try_cast_to_float
from ctxrec.io.parsers.strings import cast_to_strings, to_mask
from ctxrec.kernels.arrays import Array, Float64Array

_TIME_FORMAT = (
    r"(?i)^(?P<before>[^:]*?)(?:(?:^|[ T,_-]|:)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?[\s\x{a0}\x{202f}]*(?P<meridiem>[ap]\.?m\.?)?"
    r"\s*(?P<zone>[a-z]{0,4}\s*(?:[+-]\d{1,2}(?::?\d\d)?)?)(?:\s+[a-z]{3,4}|\s*\([^)]*\))?"
    r"(?P<after>\s+\d{4})?)?$"
)
_COMPACT_DATETIME = COMPACT_DATE + r"[T ]?([0-2]\d)([0-5]\d)"
_NUMERIC = r"^[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$|^\d{1,3}([ ,.'\x{a0}\x{202f}]\d{3}){2,}$"
# A spreadsheet displays 1700000123 as 1.7E+09, and saves the rounded form.
_ROUNDED_NUMBER = r"^\d[.,]?\d{0,5}E\+(09|1\d)$"
_OFFSET = re.compile(r"([a-z]*)\s*(?:([+-])(\d{1,2}?):?(\d\d)?)?")
_CLOCK_WORD = re.compile(r"^(uhr|uur|h|hs|hrs)$")
# Unambiguous abbreviations only; CST and IST each name several zones.
_ZONE_HOURS = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONE_HOURS |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_NO_OFFSET = np.inf
_UNIX_EPOCH_SERIAL = 25_569
_SERIAL_RANGE = (32_874, 54_789)  # the years 1990 to 2049


class TimeParser:
    """Parses the chunks of one column.

    `iter_column` yields the whole column, and is called only to infer the date order if `order` is
    None. `default_order` applies if several orders fit. Times without an offset are in `zone`.
    """

    def __init__(
        self,
        name: str,
        sample: pa.Array,
        iter_column: Callable[[], Iterable[pa.Array]],
        zone: ZoneInfo,
        order: DateOrder | None,
        default_order: DateOrder | None = None,
    ) -> None:
        self._name, self._iter_column, self._zone = name, iter_column, zone
        self.order, self._default_order, self.has_default_order = order, default_order, False
        # The format of numeric values is inferred once, so that it is the same in every row.
        texts = pc.utf8_trim_whitespace(cast_to_strings(sample[:1_000]))
        numeric = texts.filter(pc.match_substring_regex(texts, _NUMERIC))
        numbers = parse_numbers(numeric, decimal_comma=True)[0]
        self.has_serial_dates = _is_mostly_true(
            (numbers >= _SERIAL_RANGE[0]) & (numbers < _SERIAL_RANGE[1])
        )
        is_compact = pc.match_substring_regex(numeric, COMPACT_TIME)
        self.has_compact_times = _is_mostly_true(to_mask(is_compact))

    def parse(self, column: pa.Array) -> Float64Array:
        """Returns Unix seconds, rounded to microseconds; NaN for an invalid value."""
        seconds = self._parse_typed(column)
        if seconds is None:
            texts = cast_to_strings(column)
            seconds = self._parse_uniform(texts)
            if seconds is None:
                seconds = self._parse_mixed(pc.utf8_trim_whitespace(texts))
        with np.errstate(over="ignore", invalid="ignore"):
            return np.where(seconds == np.floor(seconds), seconds, np.round(seconds * 1e6) / 1e6)

    def _parse_typed(self, column: pa.Array) -> Float64Array | None:
        if pa.types.is_timestamp(column.type):
            ticks = column.cast(pa.int64())
            if column.type.unit == "ns":
                ticks = pc.divide(ticks, 1_000)
            ticks_per_second = {"s": 1, "ms": 1e3}.get(column.type.unit, 1e6)
            seconds: Float64Array = ticks.to_numpy(zero_copy_only=False) / ticks_per_second
            return seconds if column.type.tz else wall_clock_to_utc(seconds, self._zone)
        is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        numbers = try_cast_to_float(column) if is_number and not self.has_compact_times else None
        return None if numbers is None else self._parse_numeric(numbers)

    def _parse_uniform(self, texts: pa.Array) -> Float64Array | None:
        """Fast path for a chunk of only plain numbers or only ISO 8601; otherwise None."""
        if not self.has_compact_times and (numbers := try_cast_to_float(texts)) is not None:
            return self._parse_numeric(_invalidate_rounded(texts, numbers))
        for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            try:
                texts[:1].cast(timestamp_type)
                return self._parse_typed(texts.cast(timestamp_type))
            except pa.ArrowInvalid:
                continue
        return None

    def _parse_numeric(self, numbers: Float64Array) -> Float64Array:
        if self.has_serial_dates:
            milliseconds = np.round((numbers - _UNIX_EPOCH_SERIAL) * DAY * 1e3)
            # A serial with five decimals is off by up to half a second.
            return wall_clock_to_utc(np.round(milliseconds / 1e3), self._zone)
        return scale_to_seconds(numbers)

    def _parse_mixed(self, texts: pa.Array) -> Float64Array:
        seconds = np.full(len(texts), np.nan)
        matches_number = to_mask(pc.match_substring_regex(texts, _NUMERIC))
        is_numeric = matches_number & (not self.has_compact_times)
        if is_numeric.any():
            digits = texts.filter(is_numeric)
            numbers = try_cast_to_float(digits)
            if numbers is None:
                numbers = parse_numbers(digits, decimal_comma=True)[0]
            seconds[is_numeric] = self._parse_numeric(_invalidate_rounded(digits, numbers))
        if not is_numeric.all():
            seconds[~is_numeric] = self._combine_parts(_extract_parts(texts.filter(~is_numeric)))
        return seconds

    def _combine_parts(self, parts: dict[str, pa.Array]) -> Float64Array:
        days = _map_distinct(parts["date"], self._parse_days)
        local_seconds = days * DAY + _parse_time_of_day(parts)
        offset = _map_distinct(parts["zone"], _parse_offset)
        is_local = offset == _NO_OFFSET
        seconds = local_seconds - np.where(is_local, 0, offset)
        seconds[is_local] = wall_clock_to_utc(local_seconds[is_local], self._zone)
        return seconds

    def _parse_days(self, text: str) -> float:
        days_by_order = parse_date(text)
        if days_by_order and None not in days_by_order:
            self.order = self.order or self._infer_order()
            return days_by_order.get(self.order, np.nan)
        return days_by_order.get(None, np.nan)

    def _infer_order(self) -> DateOrder:
        try:
            return infer_date_order(self._iter_date_counts(), self._name)
        except AmbiguousDatesError:
            if self._default_order is None:
                raise
            self.has_default_order = True
            return self._default_order

    def _iter_date_counts(self) -> Iterator[tuple[str, int]]:
        for column in self._iter_column():
            texts = pc.utf8_trim_whitespace(cast_to_strings(column))
            dates = pc.replace_substring_regex(texts, r"[ T,_-]+\d{1,2}:.*", "").drop_null()
            counts = pc.value_counts(dates)
            yield from zip(*(field.to_pylist() for field in counts.flatten()), strict=True)


def _is_mostly_true(flags: Array) -> bool:
    return bool(len(flags) and flags.mean() > 0.9)


def _invalidate_rounded(texts: pa.Array, numbers: Float64Array) -> Float64Array:
    """Sets to NaN, in place, the numbers that a spreadsheet has rounded."""
    round_rows = np.flatnonzero(numbers == np.floor(numbers / 1e4) * 1e4)
    is_rounded = to_mask(pc.match_substring_regex(texts.take(round_rows), _ROUNDED_NUMBER))
    numbers[round_rows[is_rounded]] = np.nan
    return numbers


def _extract_parts(texts: pa.Array) -> dict[str, pa.Array]:
    """Splits each text into the groups of `_TIME_FORMAT`; all are empty if it does not match."""
    if pc.any(pc.match_substring_regex(texts, _COMPACT_DATETIME)).as_py():
        texts = pc.replace_substring_regex(
            texts, _COMPACT_DATETIME + r"(\d\d)", r"\1-\2-\3 \4:\5:\6"
        )
        texts = pc.replace_substring_regex(texts, _COMPACT_DATETIME, r"\1-\2-\3 \4:\5")
    matches = pc.extract_regex(texts, _TIME_FORMAT)
    fields = zip(matches.type.names, matches.flatten(), strict=True)
    parts = {name: values.fill_null("") for name, values in fields}
    return parts | {"date": pc.binary_join_element_wise(parts["before"], parts["after"], "")}


def _parse_time_of_day(parts: dict[str, pa.Array]) -> Float64Array:
    """Returns seconds since midnight; NaN for an invalid time of day."""
    hour, minute, second = (
        _map_distinct(parts[name], lambda text: int(text or 0))
        for name in ("hour", "minute", "second")
    )
    meridiem = _map_distinct(parts["meridiem"], lambda text: " ap".index(text[:1].lower()))
    is_valid = (hour < np.where(meridiem, 13, 24)) & (minute < 60) & (second < 60)
    hour = np.where(meridiem, hour % 12 + (meridiem - 1) * 12, hour)
    digits = pc.utf8_rpad(pc.utf8_slice_codeunits(parts["fraction"], 0, 6), 6, "0")
    fraction = digits.cast(pa.int64()).to_numpy() / 1e6
    return np.where(is_valid, hour * HOUR + minute * 60 + second + fraction, np.nan)


def _parse_offset(text: str) -> float:
    """Returns the UTC offset in seconds; `_NO_OFFSET` if there is none, NaN if it is invalid."""
    match = _OFFSET.fullmatch(_CLOCK_WORD.sub("", text.strip().lower()))
    if not match or (match[1] and match[1] not in _ZONE_HOURS):
        return np.nan
    name, sign, hours, minutes = match.groups()
    if not sign:
        return _ZONE_HOURS[name] * HOUR if name else _NO_OFFSET
    seconds = int(hours) * HOUR + int(minutes or 0) * 60
    return np.nan if seconds >= DAY else -seconds if sign == "-" else seconds


def _map_distinct(texts: pa.Array, convert: Callable[[str], float]) -> Float64Array:
    encoded = texts.dictionary_encode()
    values = np.array([convert(text) for text in encoded.dictionary.to_pylist()], np.float64)
    converted: Float64Array = values[encoded.indices.to_numpy()]
    return converted
