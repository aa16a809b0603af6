"""The kinds of list, on logs with a planted structure and against reference formulas."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.ranking.request import History, Request
from tests.library.helpers import DAY, START, build_log, generate_events, get_item_ids, get_scores

POPULAR = {"algorithm": "popular"}
END = START + 200 * DAY
REQUESTS = {
    "personalized": {"user_id": "u1"},
    "trending": {"user_id": "u1"},
    "new_items": {"user_id": "u1"},
    "buy_again": {"user_id": "u1"},
    "similar": {"similar_to": ["i1"]},
    "bought_together": {"similar_to": ["i1", "i2"]},
}


def create_events(user_id, item_ids, day, event_type="purchase"):
    fields = {"user_id": user_id, "timestamp": START + day * DAY, "event_type": event_type}
    return [{**fields, "item_id": item_id} for item_id in item_ids.split()]


@cache
def create_shop_log():
    """Tents are viewed together and bought with pegs. A fan sells only in the last days."""
    events = []
    for day in range(200):
        user_id = f"u{day}"
        events += create_events(user_id, "tent-a tent-b", day, "view")
        events += create_events(user_id, f"tent-{'ab'[day % 2]} pegs", day + 0.01)
        events += create_events(f"cook-{day}", "pan oil" if day > 50 else "pan", day)
    for index in range(25):
        events += create_events(f"hot-{index}", "fan", 197 + index / 10)
    return build_log(events)


def test_trending_ranks_a_burst_above_steady_sellers_and_ignores_one_users_repeats():
    model = ctxrec.fit(POPULAR, create_shop_log())
    assert model.recommend(kind="trending")[0].item_id == "fan" != model.recommend()[0].item_id
    spam = [
        event for step in range(500) for event in create_events("bot", "spam", 199 + step / 1e3)
    ]
    assert model.update(build_log(spam)).recommend(kind="trending")[-1].item_id == "spam"
    burst = [event for user in range(80) for event in create_events(f"new-{user}", "hat", 200)]
    updated = model.update(build_log(burst))
    assert updated.recommend(kind="trending")[0].item_id == "hat"
    assert updated.recommend(kind="new_items")[0].item_id == "hat"


def test_new_items_are_dated_by_availability_or_else_by_their_first_event():
    items = [
        {"item_id": "unsold", "created_at": END},
        {"item_id": "pegs", "created_at": END},
        {"item_id": "added-later", "created_at": END + 1},
        {"item_id": "launched", "available_from": END + DAY},
        {"item_id": "announced", "available_from": END + 9 * DAY},
        {"item_id": "pan", "available_from": START + 100 * DAY},
    ]
    model = ctxrec.fit(POPULAR, create_shop_log()).with_items(items)
    ranking = model.recommend(n=5, at=END + 2 * DAY, kind="new_items")
    assert get_item_ids(ranking) == ["launched", "added-later", "fan", "pan", "oil"]


def test_bought_together_gives_complements_and_similar_gives_substitutes():
    titles = {"tent-a": "Dome tent, green", "tent-b": "Dome tent, red", "pegs": "Steel pegs"}
    items = [{"item_id": item_id, "title": title} for item_id, title in titles.items()]
    model = ctxrec.fit({"algorithm": "auto"}, create_shop_log()).with_items(items)

    def get_model_ids(kind, *cart):
        ranking = model.recommend(similar_to=cart, kind=kind)
        return [entry.item_id for entry in ranking if entry.source == "model"]

    assert get_model_ids("similar", "tent-a")[0] == "tent-b"
    assert get_model_ids("bought_together", "tent-a") == ["pegs"]
    assert set(get_model_ids("bought_together", "tent-a", "pan")) == {"pegs", "oil"}


def test_bought_together_alternates_other_colours_with_complements():
    events = [
        e
        for n in range(9)
        for e in create_events(f"u{n}", "red green blue" + " cell" * (n < 5) + " hook" * (n < 3), 0)
    ]
    model = ctxrec.fit(POPULAR, build_log([*events, *create_events("other", "red green", 0)]))
    request = {"similar_to": ["red"], "kind": "bought_together"}
    assert get_item_ids(model.recommend(**request)) == ["green", "blue", "cell", "hook"]
    clocks = [
        {"item_id": name, "title": f"Bakelite alarm clock, {name}"}
        for name in ("red", "green", "blue")
    ]
    model = model.with_items(
        [*clocks, *({"item_id": id_, "title": id_} for id_ in ("cell", "hook"))]
    )
    assert get_item_ids(model.recommend(**request)) == ["cell", "green", "hook", "blue"]


@pytest.mark.parametrize("field", ["title", "categories", "embedding", "behaviour"])
def test_diversity_separates_similar_items(field):
    """Clocks are the three most popular items, and lamps the next three."""
    item_ids = [f"{product}-{n}" for product in ("clock", "lamp") for n in range(3)]
    events = [
        event
        for user in range(9)
        for event in create_events(
            f"u{user}", " ".join(item_ids[:3] if user < 6 else item_ids[3:]), 0
        )
    ]
    get_content = {
        "title": lambda id_: {"title": id_},
        "categories": lambda id_: {"categories": [id_[:4]]},
        "embedding": lambda id_: {"embedding": [9 if "clock" in id_ else -9, int(id_[-1]), 1]},
        "behaviour": lambda _: {},
    }[field]
    items = [{"item_id": item_id, **get_content(item_id)} for item_id in item_ids]
    model = ctxrec.fit(POPULAR, build_log(events), items=items)
    assert get_item_ids(model.recommend(n=2)) == ["clock-0", "clock-1"]
    first_id, second_id = get_item_ids(model.recommend(n=2, filters={"diversity": 0.4}))
    assert (first_id, second_id[:4]) == ("clock-0", "lamp")


@pytest.mark.parametrize(("day", "expected"), [(176, "coffee"), (182, "milk")])
def test_buy_again_ranks_the_item_that_is_due(day, expected):
    """Milk is bought every 7 days until day 175, and coffee every 30 days until day 145."""
    history = [event for past in range(126, 176, 7) for event in create_events("", "milk", past)]
    history += [event for past in range(85, 146, 30) for event in create_events("", "coffee", past)]
    history += create_events("", "pan", 170, "view") + create_events("", "oil", 100)
    history += create_events("", "oil", 101, "return")
    history = [{key: event[key] for key in event.keys() - {"user_id"}} for event in history]
    model = ctxrec.fit(POPULAR, create_shop_log())
    item_ids = get_item_ids(
        model.recommend(history=history, at=START + day * DAY, kind="buy_again")
    )
    assert (item_ids[0], set(item_ids)) == (expected, {"milk", "coffee"})
    assert model.recommend("stranger", kind="buy_again") == []


def test_buy_again_learns_whether_a_shops_customers_repeat_recent_purchases():
    """Each user buys a new item every 10 days, and repeats either the newest or the oldest one."""

    def get_top_id(lag):
        events = [
            event
            for user in range(150)
            for step in range(12)
            for event in create_events(
                f"u{user}", f"i{user}-{step} i{user}-{step - lag}", 10 * step
            )
        ]
        history = [{"item_id": "old", "timestamp": END - 40 * DAY, "event_type": "purchase"}]
        history += [history[0] | {"item_id": "recent", "timestamp": END - 10 * DAY}]
        model = ctxrec.fit(POPULAR, build_log(events))
        return model.recommend(history=history, at=END, kind="buy_again")[0].item_id

    assert (get_top_id(1), get_top_id(4)) == ("recent", "old")


def compute_complements_slowly(baskets, cart):
    """`baskets` are (user, day, items), on distinct days."""
    days = [day for _, day, _ in baskets]
    span = max(max(days) - min(days), 1 / 24)

    def decay(day, half_life):
        return 0.5 ** ((max(days) - day) / half_life)

    def sum_counts(half_life):
        counts = defaultdict(float)
        for _, day, items in baskets:
            for item in items:
                counts[item] += decay(day, half_life)
        return counts

    recent, baseline = sum_counts(0.02 * span), sum_counts(0.3 * span)
    ratio = sum(recent.values()) / sum(baseline.values())
    pairs = [(decay(d, 0.3 * span) / math.sqrt(len(s) - 1), s) for _, d, s in baskets if len(s) > 1]
    user_items = defaultdict(set)
    for user, _, items in baskets:
        user_items[user] |= items
    users = [(len(items) ** -0.5, items) for items in user_items.values()]

    def estimate(sets, given_item, item, prior):
        pseudo_count = 3 * (np.mean([weight for weight, _ in sets]) if sets else 1)
        joint = sum(weight for weight, items in sets if {given_item, item} <= items)
        total = sum(weight for weight, items in sets if given_item in items)
        return (joint + 2 * pseudo_count * prior) / (total + pseudo_count)

    scores = defaultdict(float)
    for given_item in cart:
        for item in recent.keys() - cart:
            probability = estimate(pairs, given_item, item, estimate(users, given_item, item, 0))
            growth = (recent[item] + 2) / (baseline[item] * ratio + 2)
            scores[item] += (probability * math.sqrt(growth)) ** 1.5
    return {item: score for item, score in scores.items() if score}


ITEM_SETS = st.sets(st.sampled_from("abcdefg"), min_size=1, max_size=3)


@settings(max_examples=40)
@given(st.lists(ITEM_SETS, min_size=1, max_size=12), ITEM_SETS)
def test_bought_together_matches_reference(item_sets, cart):
    # Each day has the same count of events, so model time is wall time.
    baskets = [(f"u{day % 5}", day, items) for day, items in enumerate(item_sets)]
    events = [
        event
        for user, day, items in baskets
        for event in create_events(user, " ".join((sorted(items) * 3)[:3]), day)
    ]
    model = ctxrec.fit(POPULAR | {"fill": False}, build_log(events))
    actual = get_scores(model, similar_to=cart, kind="bought_together")
    assert actual == pytest.approx(compute_complements_slowly(baskets, cart), rel=1e-5)


@cache
def fit_random_model(algorithm):
    items = [
        {"item_id": f"i{n}", "title": f"t{n % 4}", "categories": [f"c{n % 2}"]} for n in range(30)
    ]
    return ctxrec.fit(
        {"algorithm": algorithm}, build_log(generate_events(3, count=900))
    ).with_items(items)


@pytest.mark.parametrize("algorithm", ["auto", "item_knn"])
@pytest.mark.parametrize("kind", REQUESTS)
def test_every_kind_obeys_rules_explains_and_survives_saving(algorithm, kind, tmp_path):
    model, request = fit_random_model(algorithm), REQUESTS[kind] | {"kind": kind, "at": END}
    rules = {"categories": ["c0"], "pins": [{"item_id": "i28", "position": 1}]}
    ranking = model.recommend(**request, filters=rules, explain=True)
    assert (ranking[0].item_id, ranking[1].source) == ("i28", "model")
    assert all(int(entry.item_id[1:]) % 2 == 0 for entry in ranking)
    for entry in ranking:
        assert sum(reason["contribution"] for reason in entry.because) == pytest.approx(entry.score)
    model.save(tmp_path / "model.npz")
    loaded = ctxrec.Model.load(tmp_path / "model.npz", model.log)
    assert loaded.recommend(**request) == model.recommend(**request)
    if "user_id" in request:
        table = model.recommend_many(["u2", "u1"], at=END, kind=kind).to_pylist()
        item_ids = [row["item_id"] for row in table if row["user_id"] == "u1"]
        assert item_ids == get_item_ids(model.recommend(**request))


@pytest.mark.parametrize("kind", REQUESTS)
def test_pages_of_every_kind_concatenate_to_the_long_list(kind):
    history = History(
        [f"i{n}" for n in range(6)], [START + n * DAY for n in range(6)], ["purchase"] * 6
    )
    fields = {
        "history": history,
        "at": END,
        "kind": kind,
        "similar_to": REQUESTS[kind].get("similar_to", ()),
    }
    model, served = fit_random_model("auto"), []
    for _ in range(3):
        first, page = model.recommend_batch(
            [Request(n=2, **fields), Request(n=2, served=served, **fields)]
        )
        served = served + page.item_ids
    assert served == model.recommend_batch([Request(n=6, **fields)])[0].item_ids
    assert first.item_ids == served[:2]


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("event_count", [0, 1])
def test_every_kind_serves_a_nearly_empty_log(kind, event_count):
    model = ctxrec.fit(POPULAR, build_log(create_events("u1", "i1", 0)[:event_count]))
    expected = ["i1"] if kind == "buy_again" and event_count else []
    assert get_item_ids(model.recommend(**REQUESTS[kind], kind=kind)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "best"}, "kind must be one of"),
        ({"kind": "bought_together"}, "requires similar_to"),
        ({"kind": "trending", "similar_to": ["i1"]}, "takes no similar_to"),
    ],
)
def test_kind_must_suit_the_arguments(options, message):
    with pytest.raises(ctxrec.InputError, match=message):
        fit_random_model("item_knn").recommend(**options)
