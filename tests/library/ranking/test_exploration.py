"""Impressions, `max_impressions` and `exploration` in the library."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.ranking.filters import Filters
from ctxrec.ranking.request import Request
from tests.library.helpers import get_item_ids
from tests.support.logs import DAY, START, create_log, generate_genre_log

AT = START + 701 * DAY
USER_IDS = [f"u{n}" for n in range(300)]


@cache
def fit_model(new_count=30):
    """Users and items have one of ten genres. No event is on a `new` item."""
    items = [{"item_id": f"i{n}", "categories": [f"g{n // 20}"]} for n in range(200)]
    items += [{"item_id": f"new{n}", "categories": [f"g{n % 10}"]} for n in range(new_count)]
    return ctxrec.fit({"algorithm": "item_knn"}, generate_genre_log(users=600), items=items)


def list_explored(model, **filters):
    rows = model.recommend_many(USER_IDS, at=AT, filters=filters).to_pylist()
    return [(row["user_id"], row["item_id"]) for row in rows if row["source"] == "exploration"]


@pytest.mark.parametrize("new_count", [30, 3_000])
def test_stated_fraction_goes_to_new_items_that_match_the_user(new_count):
    explored = list_explored(fit_model(new_count), exploration=0.15)
    assert len(explored) / (10 * len(USER_IDS)) == pytest.approx(0.15, abs=0.01)
    assert all(item_id.startswith("new") for _, item_id in explored)
    assert sum(user_id[-1] == item_id[-1] for user_id, item_id in explored) > 0.7 * len(explored)


def test_clicks_raise_exploration_frequency_and_ignored_impressions_lower_it(tmp_path):
    events = [(f"v{n}", "new0", AT - n, "click") for n in range(8)]
    events += [(f"v{n}", f"new{n % 2 * 10}", AT - n, "impression") for n in range(200)]
    fit_model().update(create_log(*events)).save(tmp_path / "model.npz")
    model = ctxrec.Model.load(tmp_path / "model.npz", fit_model().log)
    explored = list_explored(model, exploration=0.1, categories=["g0"])
    counts = Counter(item_id for _, item_id in explored)
    assert counts["new0"] > counts["new20"] > 3 * counts["new10"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    user_id=st.sampled_from(USER_IDS),
    rules=st.fixed_dictionaries(
        {"exploration": st.sampled_from([0.1, 0.35, 1])},
        optional={
            "categories": st.just(["g1", "g2"]),
            "max_per_category": st.integers(1, 3),
            "pins": st.just([{"item_id": "new1", "position": 2}]),
            "diversity": st.just(0.4),
        },
    ),
)
def test_exploration_obeys_the_other_rules(user_id, rules):
    model, filters = fit_model(), Filters.model_validate(rules)
    request = Request(user_id, at=AT, exclude=["new2"], filters=filters, explain=True)
    [first] = model.recommend_batch([request])
    [second] = model.recommend_batch([replace(request, served=first.item_ids)])
    item_ids = first.item_ids + second.item_ids
    assert len(set(item_ids)) == len(item_ids) and "new2" not in item_ids
    genres = Counter(
        int(id_[-1]) if id_[0] == "n" else int(id_[1:]) // 20 for id_ in first.item_ids
    )
    assert max(genres.values()) <= rules.get("max_per_category", 10)
    assert "categories" not in rules or genres.keys() <= {1, 2}
    if "pins" in rules and len(first.item_ids) == 10:
        assert (first.item_ids[1], first.sources[1]) == ("new1", "pinned")
    for rank, (item_id, source) in enumerate(zip(first.item_ids, first.sources, strict=True)):
        if source == "exploration":
            assert model.why_not(request, item_id) == ("recommended", rank + 1)
            assert first.because[rank] == [{"kind": "exploration", "contribution": 0}]


EVENTS = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from(["impression"] * 3 + ["click"])), max_size=14
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(events=EVENTS, count=st.integers(1, 3), days=st.sampled_from([2.5, 30]))
def test_max_impressions_equals_a_reference(events, count, days):
    rows = [("u", item, START + day * DAY, type_) for day, (item, type_) in enumerate(events)]
    log = create_log(*rows, *(("v", item, START, "click") for item in "abc"))
    model, at = ctxrec.fit({"algorithm": "popular", "repeats": True}, log), START + 10 * DAY
    impression_counts = Counter()
    for _, item, timestamp, type_ in rows:
        if at - days * DAY < timestamp <= at:
            impression_counts[item] = impression_counts[item] + 1 if type_ == "impression" else 0
    filters = {"max_impressions": {"count": count, "days": days}}
    item_ids = get_item_ids(model.recommend("u", at=at, filters=filters))
    assert set(item_ids) == {item for item in "abc" if impression_counts[item] < count}
    assert model.recommend_many(["u"], at=at, filters=filters)["item_id"].to_pylist() == item_ids


def test_impression_is_neither_positive_nor_seen():
    frame = pd.DataFrame(
        [("u", "a", 1, "view"), *((user, "b", 2, "impression") for user in "vwx")],
        columns=["user_id", "item_id", "timestamp", "event_type"],
    )
    model = ctxrec.fit({"algorithm": "popular"}, frame).with_items([{"item_id": "b"}])
    assert [(entry.item_id, entry.score) for entry in model.recommend("v")] == [("a", 1), ("b", 0)]
