"""Rating k-NN and review k-NN, compared with reference implementations."""

from datetime import UTC, datetime

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import ctxrec
from tests.library import reference_ratings
from tests.library.helpers import (
    DAY,
    START,
    build_log,
    generate_events,
    get_scores,
    normalize_scores,
)
from tests.library.reference_knn import TopKTieError

WINDOWS = st.sampled_from(
    [{}, {"window_days": 120}, {"window_days": 60, "previous_years": 1}]
) | st.just({"window_days": 400, "previous_years": 2})


def generate_rated_events(seed):
    """Returns three years of events. Every seventh is unrated, as are all events of item i2."""
    events = generate_events(seed, count=500, days=1_100)
    for row, event in enumerate(events):
        if row % 7 == 0 or event["item_id"] == "i2":
            event["rating"] = None
    return events


def drop_seen_items(scores, events, at):
    seen = {e["item_id"] for e in events if e["user_id"] == "u1" and e["timestamp"] <= at}
    return {item: score for item, score in scores.items() if item not in seen}


def build_rating_log(rows):
    users, items, ratings, times = zip(*((*row, START)[:4] for row in rows), strict=True)
    return ctxrec.Interactions.from_arrays(users, items, times, ratings=ratings)


@settings(max_examples=80, deadline=None)
@given(
    st.sampled_from([1, 3, 50]),
    st.sampled_from([1, 2, 4, 30]),
    WINDOWS,
    st.integers(0, 20),
    st.integers(100, 1_100),
)
def test_rating_knn_matches_reference(k, min_overlap, window, seed, day):
    config = {
        "algorithm": "rating_knn",
        "k": k,
        "min_overlap": min_overlap,
        "fill": False,
        **window,
    }
    events, at = generate_rated_events(seed), START + day * DAY
    try:
        expected = drop_seen_items(
            reference_ratings.score_rating_knn(config, events, "u1", at), events, at
        )
    except TopKTieError:
        reject()
    model = ctxrec.fit(config, build_log(events))

    actual = get_scores(model, "u1", at=at)

    assert actual == pytest.approx(expected)
    means = reference_ratings.compute_item_means(events)
    order = [(score, means.get(item, -1)) for item, score in actual.items()]
    assert order == sorted(order, reverse=True)
    assert [entry.item_id for entry in model.recommend("u1", 3, at=at)] == list(actual)[:3]


@settings(max_examples=50, deadline=None)
@given(
    st.sampled_from([["purchase"], ["view", "purchase"]]),
    st.sampled_from([90, 2_000]),
    st.sampled_from([50, 300]),
    st.sampled_from([1, 3]),
    st.integers(0, 20),
    st.integers(100, 1_100),
)
def test_review_knn_matches_reference(event_types, window, half_life, min_overlap, seed, day):
    config = {
        "algorithm": "review_knn",
        "event_types": event_types,
        "window_days": window,
        "half_life_days": half_life,
        "min_overlap": min_overlap,
        "fill": False,
    }
    events, at = generate_rated_events(seed), START + day * DAY
    expected = drop_seen_items(
        reference_ratings.score_review_knn(config, events, "u1", at), events, at
    )

    actual = get_scores(ctxrec.fit(config, build_log(events)), "u1", at=at)

    assert normalize_scores(actual) == pytest.approx(normalize_scores(expected), rel=1e-6, abs=1e-9)


CORRELATED_RATINGS = [("x", "a", 1), ("x", "b", 5), ("v", "a", 1), ("v", "b", 5)]


def test_window_excludes_start_and_includes_end():
    at = START + 100 * DAY
    boundary_ratings = [
        ("start", 5, at - 10 * DAY),
        ("in", 2, at - DAY),
        ("end", 4, at),
        ("late", 5, at + 1),
    ]
    log = build_rating_log(CORRELATED_RATINGS + [("v", *rating) for rating in boundary_ratings])

    model = ctxrec.fit({"algorithm": "rating_knn", "window_days": 10}, log)

    assert get_scores(model, "x", at=at) == {"end": 4, "start": 3, "late": 3, "in": 2}


def test_previous_year_maps_leap_day_to_28_february():
    def get_noon_timestamp(*date):
        return datetime(*date, 12, tzinfo=UTC).timestamp()

    days = {"27": (2023, 2, 27), "28": (2023, 2, 28), "1": (2023, 3, 1), "now": (2024, 2, 29)}
    rows = [
        ("v", item, 1 if item == "now" else 5, get_noon_timestamp(*date))
        for item, date in days.items()
    ]
    config = {"algorithm": "rating_knn", "window_days": 0.25, "previous_years": 1}

    model = ctxrec.fit(config, build_rating_log(CORRELATED_RATINGS + rows))

    scores = get_scores(model, "x", at=get_noon_timestamp(2024, 2, 29))
    assert scores == {"28": 5, "1": 3, "27": 3, "now": 1}


def test_predictions_are_not_clipped_and_may_be_zero_or_negative():
    rows = [("x", "a", -1), ("x", "b", 1), ("v", "a", -1), ("v", "b", 1)]
    log = build_rating_log([*rows, ("v", "c", -9), ("v", "d", 9), ("v", "e", 0)])

    ranking = ctxrec.fit({"algorithm": "rating_knn"}, log).recommend("x", explain=True)

    actual = [entry[:3] for entry in ranking]
    assert actual == [("d", 9, "model"), ("e", 0, "model"), ("c", -9, "model")]
    assert all("popularity" not in str(entry.because) for entry in ranking)


def test_neighbour_ties_are_broken_by_overlap():
    rows = [*CORRELATED_RATINGS, ("x", "c", 3), ("v", "from-v", 5), ("v", "low", 1)]
    rows += [("w", "a", 1), ("w", "b", 5), ("w", "c", 3), ("w", "from-w", 5), ("w", "low", 1)]

    model = ctxrec.fit({"algorithm": "rating_knn", "k": 1}, build_rating_log(rows))

    assert model.recommend("x", 1)[0].item_id == "from-w"


@pytest.mark.parametrize("algorithm", ["rating_knn", "review_knn"])
def test_log_without_ratings_falls_back_to_popular(algorithm):
    log = ctxrec.Interactions.from_arrays(list("uvv"), list("aab"), [START] * 3)

    model = ctxrec.fit({"algorithm": algorithm}, log, validate=False)

    assert [entry[::2] for entry in model.recommend("u")] == [("b", "popular")]
    assert model.summary()["ratings"] == 0
