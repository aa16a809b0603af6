"""With no tuning, `auto` follows event weights, low ratings, repeats, seasons and new events."""

from functools import cache

import numpy as np
import pytest

import ctxrec
from tests.library.helpers import get_item_ids
from tests.support.logs import DAY, START, generate_genre_columns

AUTO = {"algorithm": "auto"}
PURCHASES = AUTO | {"objective": {"event_types": ["Purchase"]}}
create_log = ctxrec.Interactions.from_arrays


def generate_funnel_log(user_count, **settings):
    """`teaser` items get most views and no purchase. Half the views of a `product` convert."""
    rng, rows = np.random.default_rng(0), []
    for user in range(user_count):
        for time in START + rng.integers(100 * DAY, size=6):
            is_teaser = rng.random() < 0.6
            item = f"teaser{rng.integers(12)}" if is_teaser else f"product{rng.integers(60)}"
            rows.append((user, item, time, "view"))
            if not is_teaser and rng.random() < 0.5:
                rows.append((user, item, time + 60, "purchase"))
    users, items, times, event_types = zip(*rows, strict=True)
    return create_log(users, items, times, event_types=event_types, settings=settings)


@pytest.mark.parametrize("user_count", [25, 1_000])
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (PURCHASES, {}),
        (AUTO, {"event_weights": {"purchase": 20}}),
        (AUTO | {"repeats": False}, {"event_weights": {"purchase": 20}}),
    ],
)
def test_items_that_are_never_bought_rank_low(user_count, config, settings):
    model = ctxrec.fit(config, generate_funnel_log(user_count, **settings))
    lists = [get_item_ids(model.recommend(user, 5, at=START + 100 * DAY)) for user in range(25)]
    assert np.mean(np.char.startswith(lists, "teaser")) < 0.2


@pytest.mark.parametrize("repeats", ["auto", False])
def test_only_a_purchase_hides_an_item_from_a_purchase_objective(repeats):
    model = ctxrec.fit(PURCHASES | {"repeats": repeats}, generate_funnel_log(300))
    assert model.summary()["repeats"] == {"view": True, "*": False}
    history = [
        {"item_id": "product1", "event_type": "purchase"},
        {"item_id": "product2", "event_type": "view"},
    ]
    item_ids = get_item_ids(model.recommend(history=history, n=100, at=START + 100 * DAY))
    assert item_ids[0] == "product2"
    assert "product1" not in item_ids


def test_objective_with_no_events_raises():
    with pytest.raises(ctxrec.InputError, match=r"objective.event_types: no event has any of"):
        ctxrec.fit(AUTO | {"objective": {"event_types": ["booking"]}}, generate_funnel_log(5))


@pytest.mark.parametrize("user_count", [30, 1_500])
def test_low_ratings_demote_similar_items(user_count):
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(user_count), 8)
    # Genre 0 is the most popular, so a list with no other history starts with it.
    genre = np.maximum(user % 5 - 2, 0)
    item = genre * 100 + rng.integers(15, size=len(user))
    times = START + rng.integers(100 * DAY, size=len(user))
    model = ctxrec.fit(AUTO, create_log(user, item, times, ratings=rng.integers(6, 11, len(user))))

    def count_similar(rating):
        history = [{"item_id": item, "rating": rating} for item in range(5)]
        item_ids = get_item_ids(model.recommend(history=history, n=5, at=START + 100 * DAY))
        return sum(int(item_id) < 100 for item_id in item_ids)

    assert (count_similar(10), count_similar(1)) == (5, 0)


@pytest.mark.parametrize(("repeat_rate", "expected"), [(0.05, False), (0.7, True)])
def test_repeats_are_decided_from_the_log(repeat_rate, expected, tmp_path):
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(20), 10)
    item = np.where(rng.random(len(user)) < repeat_rate, user, rng.integers(20, 400, len(user)))
    log = create_log(user, item, START + rng.integers(100 * DAY, size=len(user)))
    ctxrec.fit(AUTO, log).save(tmp_path / "model.npz")
    model = ctxrec.Model.load(tmp_path / "model.npz")
    assert model.summary()["repeats"] is expected
    seen = str(item[0])
    assert (seen in get_item_ids(model.recommend(history=[seen], n=400))) is expected
    explicit = ctxrec.fit(AUTO | {"repeats": not expected}, log)
    assert (seen in get_item_ids(explicit.recommend(history=[seen], n=400))) is not expected


def test_a_future_date_follows_its_own_season():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(1_500), 10)
    day = rng.random(len(user)) * 360
    prefix = np.where(rng.random(len(user)) < 0.7 * (day > 290), "winter", "regular")
    item = np.char.add(prefix, rng.integers(40, size=len(user)).astype(str))
    model = ctxrec.fit(AUTO, create_log(user, item, START + day * DAY))

    def get_winter_fraction(day):
        lists = [get_item_ids(model.recommend(user, at=START + day * DAY)) for user in range(50)]
        return np.mean(np.char.startswith(lists, "winter"))

    assert get_winter_fraction(361) > 0.8
    assert get_winter_fraction(500) < 0.02
    assert get_winter_fraction(700) > 0.8


@cache
def fit_genre_model():
    return ctxrec.fit(AUTO, create_log(**generate_genre_columns() | {"ratings": None}))


def test_ten_new_accounts_do_not_promote_an_item():
    model = fit_genre_model()
    now = model.log.newest_timestamp + 600
    events = {"user_id": [f"new{n}" for n in range(10)], "item_id": ["spam"] * 10}
    events["timestamp"] = [now] * 10
    updated = model.update(events)
    lists = [get_item_ids(updated.recommend(f"u{user}", at=now + 60)) for user in range(100)]
    assert sum("spam" in item_ids for item_ids in lists) < 10


def test_update_links_new_items_across_calls(tmp_path):
    model = fit_genre_model()
    now = model.log.newest_timestamp + 600
    users = [f"u{user}" for user in range(60)]
    model.update(create_log(users, ["case", "lens"] * 30, [now] * 60)).save(tmp_path / "model.npz")
    loaded = ctxrec.Model.load(tmp_path / "model.npz")
    updated = loaded.update(create_log(users, ["phone", "camera"] * 30, [now + 60] * 60))
    for first, second, other in ("case", "phone", "camera"), ("lens", "camera", "phone"):
        item_ids = get_item_ids(updated.recommend(history=[first], n=200, at=now + 120))
        assert item_ids.index(second) < min(3, item_ids.index(other))
        assert get_item_ids(updated.recommend(similar_to=[first], n=1, at=now + 120)) == [second]
