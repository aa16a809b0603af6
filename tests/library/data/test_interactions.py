"""`Interactions`: construction, validation, ordering and statistics."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec import InputError, Interactions
from tests.library import reference_knn as reference
from tests.library.helpers import build_log, generate_events


def get_rows(log):
    columns = log.user.tolist(), log.item.tolist(), log.time.tolist()
    return [(log.users[user], log.items[item], at) for user, item, at in zip(*columns, strict=True)]


@settings(max_examples=40)
@given(st.integers(0, 1_000), st.sampled_from([1, 3, 40]), st.sampled_from([2, 10**6]))
def test_events_are_stably_sorted_by_user_and_time(seed, user_count, timestamp_count):
    user, time = (
        np.random.default_rng(seed).integers([user_count, timestamp_count], size=(500, 2)).T
    )
    rows = [(str(u), str(row), t) for row, (u, t) in enumerate(zip(user, time, strict=True))]

    log = Interactions.from_arrays(user, np.arange(500), time, ratings=np.arange(500))

    assert get_rows(log) == sorted(rows, key=lambda row: (row[0], row[2]))
    assert log.rating.tolist() == [int(item) for _, item, _ in get_rows(log)]


@pytest.mark.parametrize("create_column", [list, np.array, pd.Series, pd.Categorical, pa.array])
def test_ids_are_preserved_for_every_column_type(create_column):
    log = Interactions.from_arrays(
        create_column(["007", "7", "a/b ü"]), create_column([7, 2**62, 7]), [3, 2, 1]
    )

    assert get_rows(log) == [("007", "7", 3), ("7", str(2**62), 2), ("a/b ü", "7", 1)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"item_ids": ["i"]}, "item_ids has 1 values, but user_ids has 2"),
        ({"context": {"device": []}}, "device has 0 values"),
        ({"user_ids": ["u", None]}, "user_ids: row 1 has no id"),
        ({"item_ids": ["i", ""]}, "item_ids: row 1 has an empty id"),
        ({"item_ids": ["i", "a\0b"]}, "NUL"),
        ({"timestamps": [1, np.nan]}, "timestamps: row 1"),
        ({"ratings": [1, "good"]}, "ratings must be numbers"),
        ({"ratings": [1, np.inf]}, "ratings: row 1"),
        ({"settings": {"timezone": "Mars/Olympus"}}, "IANA"),
    ],
)
def test_invalid_column_error_names_the_column(overrides, message):
    columns = {"user_ids": ["u", "v"], "item_ids": ["i", "j"], "timestamps": [1, 2]}

    with pytest.raises(InputError, match=message):
        Interactions.from_arrays(**columns | overrides)


@pytest.mark.parametrize("seed", range(3))
def test_filter_positive_drops_zero_weight_and_cancelled_events(seed):
    events = generate_events(seed)
    expected = [
        (e["user_id"], e["item_id"], e["timestamp"]) for e in reference.filter_positive(events)
    ]

    assert sorted(get_rows(build_log(events).filter_positive())) == sorted(expected)


def test_describe_returns_expected_statistics():
    log = Interactions.from_arrays(list("uuuv"), list("aabb"), [0, 0, 86_400, 172_800])

    stats = ctxrec.describe(log)

    expected = {"events": 4, "users": 2, "items": 2, "density": 0.75, "span_days": 2}
    expected |= {"tied_share": 0.25, "repeat_share": 0.25, "users_with_one_event": 0.5}
    assert {name: stats[name] for name in expected} == expected
    assert stats["traffic"]["day_of_week"]["thursday"] == 2
