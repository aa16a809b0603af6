"""Model time follows the bulk of activity, so stray events do not affect other users' rankings."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctxrec
from ctxrec.data.clock import Clock

HOUR, DAY = 3_600, 86_400
START = 1_200_000_000
END = START + 400 * HOUR
AUTO = {"algorithm": "auto"}
USERS = [f"user{index}" for index in range(0, 3_000, 30)]
create_log = ctxrec.Interactions.from_arrays


def generate_news(start=START, hours=400, prefix="story", user_count=3_000):
    """Returns the columns of a news log, in which an item is popular for a few hours."""
    rng = np.random.default_rng(0)
    hour = np.repeat(rng.random(user_count * 2) * hours, 2)
    stories = np.floor(hour - rng.exponential(4, len(hour))).astype(int)
    users = [f"user{index // 4}" for index in range(len(hour))]
    return users, [f"{prefix}{story}" for story in stories], list(start + hour * HOUR)


def concatenate_logs(*logs):
    return create_log(
        *([value for column in columns for value in column] for columns in zip(*logs, strict=True))
    )


def generate_stray_events(scenario, timestamp):
    if scenario == "trickle":
        indices = range(10)
        return (
            [f"visitor{index}" for index in indices],
            [f"story{index}" for index in indices],
            [timestamp + index * DAY for index in indices],
        )
    count = 1 if scenario == "one event" else 10_000
    items = [f"story{index % 300 if scenario == 'crawler' else 7}" for index in range(count)]
    return ["visitor"] * count, items, list(timestamp + np.arange(count) / 10)


@cache
def fit_news_model():
    return ctxrec.fit(AUTO, create_log(*generate_news()))


def get_top_item_sets(model, at):
    return [{item.item_id for item in model.recommend(user, at=at)} for user in USERS]


def assert_similar_rankings(model, stray_events):
    for at in END + 60, max(stray_events[2]) + 60:
        expected, actual = get_top_item_sets(fit_news_model(), at), get_top_item_sets(model, at)
        overlaps = [len(old & new) for old, new in zip(expected, actual, strict=True)]
        assert np.mean(overlaps) >= 8
        assert not set().union(*actual) & (set(stray_events[1]) - set().union(*expected))


@pytest.mark.parametrize("gap", [HOUR, 2 * DAY, 3_650 * DAY])
@pytest.mark.parametrize("scenario", ["one event", "trickle", "bot", "crawler"])
def test_stray_events_preserve_other_users_rankings(scenario, gap):
    events = generate_stray_events(scenario, END + gap)
    assert_similar_rankings(fit_news_model().update(create_log(*events)), events)
    log = concatenate_logs(generate_news(), events)
    assert_similar_rankings(ctxrec.fit(AUTO, log, previous=fit_news_model()), events)


@pytest.mark.parametrize("scenario", ["trickle", "bot"])
def test_stray_events_do_not_change_training(scenario):
    events = generate_stray_events(scenario, END + 365 * DAY)
    model = ctxrec.fit(AUTO, concatenate_logs(generate_news(), events))
    assert model.summary()["validation"] == fit_news_model().summary()["validation"]
    assert_similar_rankings(model, events)


@pytest.mark.parametrize("rebuild", [False, True])
def test_sustained_traffic_after_gap_dominates_ranking(rebuild):
    start = END + 3_650 * DAY
    events = generate_news(start, hours=20, prefix="new", user_count=150)
    if rebuild:
        model = ctxrec.fit(AUTO, concatenate_logs(generate_news(), events))
    else:
        model = fit_news_model().update(create_log(*events))
    top_items = [item.item_id for item in model.recommend("visitor", 5, at=start + 20 * HOUR)]
    assert len(top_items) == 5
    arrivals = sorted(zip(events[2], events[1], strict=True), reverse=True)
    first_times = {item: time for time, item in arrivals}
    assert all(first_times.get(item, 0) >= start + 10 * HOUR for item in top_items)


@pytest.mark.parametrize(
    "config",
    [
        {"algorithm": "popular", "half_life_days": 1},
        {
            "algorithm": "item_knn",
            "decay": {"half_life_days": 1, "apply_to": "matrix", "end_of_time": "global"},
        },
    ],
)
def test_single_event_does_not_move_decay_reference_time(config):
    events = generate_stray_events("one event", END + 3_650 * DAY)
    model = ctxrec.fit(config, create_log(*generate_news()))
    rebuilt = ctxrec.fit(config, concatenate_logs(generate_news(), events))
    for updated in model.update(create_log(*events)), rebuilt:
        expected, actual = (
            [item.item_id for item in each.recommend(history=["story390"], n=5)]
            for each in (model, updated)
        )
        assert actual == expected


@pytest.mark.parametrize("algorithm", ["popular", "item_knn"])
def test_popularity_counts_outlier_user_once_per_item(algorithm):
    config, events = {"algorithm": algorithm}, generate_stray_events("bot", END)
    model = ctxrec.fit(config, create_log(*generate_news()))
    [before] = model.recommend(candidates=["story7"])
    rebuilt = ctxrec.fit(config, concatenate_logs(generate_news(), events))
    for updated in model.update(create_log(*events)), rebuilt:
        assert "story7" not in [item.item_id for item in updated.recommend()]
        if algorithm == "popular":
            assert updated.recommend(candidates=["story7"])[0].score == before.score + 1


def test_model_time_is_wall_time_in_steady_traffic():
    timestamps = START + np.arange(1_000.0) * 60
    log = create_log(np.arange(1_000) % 50, np.arange(1_000) % 7, timestamps)
    timeline = Clock.fit(log)
    np.testing.assert_array_equal(timeline.get_model_times(log.time), log.time)
    assert timeline.clock.end_timestamp == timestamps[-1]


@given(st.lists(st.sampled_from([0, 1, 50, 3_000, 10**6]), min_size=1, max_size=60), st.data())
def test_clock_matches_reference_for_any_batch_split(intervals, data):
    timestamps = START + np.cumsum(intervals, dtype=float)
    clock = Clock.start(float(START), duration=50_000, activity=500)
    expected, time, offset, pending_activity = {}, START, 0, 0
    for timestamp, count in zip(*np.unique(timestamps, return_counts=True), strict=True):
        is_gap = timestamp - offset - time > 400 * 5
        speed = min((pending_activity + count) / 5, 1) if is_gap else 1
        time = min(timestamp - offset, time + 400 * count * speed)
        pending_activity = pending_activity + count if time < timestamp - offset else 0
        if pending_activity >= 5:
            offset, pending_activity = timestamp - time, 0
        expected[timestamp] = time

    split_timestamp = data.draw(st.sampled_from(timestamps.tolist()))
    for batch in (
        timestamps[timestamps < split_timestamp],
        timestamps[timestamps >= split_timestamp],
    ):
        log = create_log(np.arange(len(batch)), np.zeros(len(batch), int), batch)
        timeline = clock.advance(log)
        clock, model_times = timeline.clock, timeline.get_model_times(log.time)
        assert model_times == pytest.approx(
            [expected[timestamp] for timestamp in log.time], abs=1e-3
        )
    assert clock.to_model_time(timestamps[-1:]) == pytest.approx(timestamps[-1] - offset, abs=1e-3)
    assert (np.diff(clock.to_model_time(timestamps)) > -1e-3).all()
