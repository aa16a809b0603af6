"""Timestamp parsing, and the context factors derived from timestamps."""

from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxrec import InputError, Interactions
from ctxrec.data.context import TIME_FACTORS, get_target_context
from ctxrec.data.times import format_time, parse_time
from tests.library import reference_knn as reference
from tests.library.helpers import START

PRAGUE = ZoneInfo("Europe/Prague")
JULY_4 = datetime(2026, 7, 4, 17, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "value",
    [
        "2026-07-04T19:30:00+02:00",
        "2026-07-04t17:30:00z",
        " 2026-07-04 19:30 ",
        JULY_4,
        int(JULY_4) * 1_000,
        str(int(JULY_4)),
        datetime(2026, 7, 4, 19, 30),
        datetime(2026, 7, 4, 17, 30, tzinfo=UTC),
    ],
    ids=str,
)
def test_time_formats_parse_equally_as_scalar_and_column(value):
    log = Interactions.from_arrays(["u"], ["i"], [value], settings={"timezone": "Europe/Prague"})

    assert parse_time(value, PRAGUE) == log.time[0] == JULY_4


def test_date_is_parsed_as_local_midnight():
    for value in ("2026-07-04", date(2026, 7, 4)):
        assert format_time(parse_time(value, PRAGUE)) == "2026-07-03T22:00:00Z"


@pytest.mark.parametrize(
    "value", ["soon", "", "2026-13-01", "1969-12-31", -1, 5e13, np.nan, np.inf, True, None], ids=str
)
def test_invalid_time_is_rejected_with_row_number(value):
    with pytest.raises(InputError, match="not a time"):
        parse_time(value, UTC)
    with pytest.raises(InputError, match=r"timestamps: row 1\b.*not a time"):
        Interactions.from_arrays(["u", "u"], ["i", "i"], np.array([START, value], object))


@given(st.integers(0, 7 * 10**15))
def test_format_and_parse_round_trip(microseconds):
    timestamp = microseconds / 1e6
    assert parse_time(format_time(timestamp), PRAGUE) == pytest.approx(timestamp, abs=1e-6, rel=0)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([pd.Timestamp("2026-07-04 19:30")]),
        pd.Series([pd.Timestamp("2026-07-04 13:30", tz="America/New_York")]),
        np.array(["2026-07-04T19:30"], "datetime64[ns]"),
        pa.array([datetime(2026, 7, 4, 19, 30)]),
        pa.array([datetime(2026, 7, 4, 17, 30, tzinfo=UTC)]),
        pa.chunked_array([[datetime(2026, 7, 4, 17, 30, tzinfo=UTC)]]),
    ],
    ids=["pandas", "pandas tz-aware", "NumPy", "Arrow", "Arrow tz-aware", "chunked tz-aware"],
)
def test_datetime_column_time_zone_defaults_to_settings(column):
    log = Interactions.from_arrays(["u"], ["i"], column, settings={"timezone": "Europe/Prague"})

    assert log.time.tolist() == [JULY_4]


@settings(max_examples=25)
@given(
    st.sampled_from(["UTC", "Europe/Prague", "Asia/Kathmandu", "Australia/Lord_Howe"]),
    st.integers(10**9, 4 * 10**9),
)
def test_time_factors_use_local_time(zone, start):
    times = (start + 52_711 * np.arange(600)).tolist()
    log = Interactions.from_arrays([0] * 600, [0] * 600, times, settings={"timezone": zone})

    for factor in TIME_FACTORS:
        expected = [
            reference.get_context_value({"timestamp": at, "context": {}}, factor, zone)
            for at in times
        ]
        assert log.get_factor(factor).to_strings() == expected
        assert [get_target_context(at, ZoneInfo(zone), {})[factor] for at in times] == expected


def test_hour_changes_exactly_at_dst_transitions():
    spring, autumn = (parse_time(f"2026-{day}T01:00Z", UTC) for day in ("03-29", "10-25"))
    times = [spring - 1, spring, autumn - 1, autumn]

    log = Interactions.from_arrays([0] * 4, [0] * 4, times, settings={"timezone": "Europe/Prague"})

    assert log.get_factor("hour").to_strings() == ["1", "3", "2", "2"]


def test_context_key_overrides_time_factor_of_same_name():
    context = {"season": ["monsoon", None]}

    log = Interactions.from_arrays([0, 0], [0, 0], [JULY_4] * 2, context=context)

    assert log.get_factor("season").to_strings() == ["monsoon", "summer"]
