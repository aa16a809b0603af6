"""`objective.value` ranks by probability times a robust value."""

import math
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctxrec
from ctxrec.algorithms.auto.item_values import compute_item_values
from tests.support.logs import DAY, START

AT = START + 100 * DAY
REVENUE = {"algorithm": "auto", "objective": {"value": True}}
MARGIN = {"algorithm": "auto", "objective": {"value": "margin"}}
PRICES = {f"{genre}{index}": 50 if index % 2 else 5 for genre in "ab" for index in range(20)}


def generate_log(user_count, outlier_item=None):
    """Each user views and buys items of one genre, whatever their price."""
    rng, rows = np.random.default_rng(0), []
    for user in range(user_count):
        for index in rng.choice(20, 5, replace=False):
            item, time = f"{'ab'[user % 2]}{index}", START + rng.integers(100 * DAY)
            rows += [(user, item, time, "view", None), (user, item, time + 1, "buy", PRICES[item])]
    rows += [(0, outlier_item, AT - DAY, "buy", 1e12)] if outlier_item else []
    *columns, types, values = zip(*rows, strict=True)
    return ctxrec.Interactions.from_arrays(*columns, event_types=types, values=values)


def list_top_items(model):
    return [item.item_id for user in range(1, 21) for item in model.recommend(user, 5, at=AT)]


@pytest.mark.parametrize("user_count", [24, 500])
def test_lists_favour_revenue_despite_outlier_value(user_count):
    model = ctxrec.fit(REVENUE, generate_log(user_count, outlier_item="a0"))
    assert (model.summary()["validation"] is None) == (user_count < 100)
    item_ids = list_top_items(model)
    assert mean(PRICES[item_id] == 50 for item_id in item_ids) > 0.85
    assert mean(item_id[0] == "ba"[index // 5 % 2] for index, item_id in enumerate(item_ids)) > 0.9
    assert item_ids.count("a0") <= 2


def test_score_is_probability_times_value_after_save_and_update(tmp_path):
    log, options = generate_log(24), {"at": AT, "candidates": list(PRICES), "n": 40}
    probability_model = ctxrec.fit(
        {"algorithm": "auto", "objective": {"event_types": ["buy"]}}, log
    )
    ctxrec.fit(REVENUE, log).save(tmp_path / "model.npz")
    model = ctxrec.Model.load(tmp_path / "model.npz", log)
    probabilities = {item.item_id: item.score for item in probability_model.recommend(1, **options)}
    for item in model.recommend(1, explain=True, **options)[:10]:
        assert item.score == pytest.approx(probabilities[item.item_id] * PRICES[item.item_id])
        assert sum(reason["contribution"] for reason in item.because) == pytest.approx(item.score)
    ranking = model.recommend(similar_to=["a1"], at=AT)
    assert ranking == probability_model.recommend(similar_to=["a1"], at=AT)
    events = {"user": [1, 3, 5], "item": ["new"] * 3, "time": [AT - 60] * 3, "type": ["buy"] * 3}
    assert model.update(events).recommend(7, candidates=["new"], at=AT)[0].item_id == "new"


@pytest.mark.parametrize("values", [None, [0, -5], [None, 3]])
def test_log_without_valued_target_raises(values):
    log = ctxrec.Interactions.from_arrays(
        ["u", "u"], ["a", "b"], [START] * 2, event_types=["buy", "view"], values=values
    )
    objective = {"value": True, "event_types": ["buy"]}
    with pytest.raises(ctxrec.InputError, match=r"objective.value: no event of the types \['buy"):
        ctxrec.fit({"algorithm": "auto", "objective": objective}, log)


def test_attribute_ranks_by_current_catalogue_and_caps_outlier_margin():
    def create_items(get_margin):
        return [{"item_id": i, "attributes": {"margin": get_margin(i)}} for i in PRICES]

    items = create_items(lambda item_id: 1e15 if item_id == "a1" else 55 - PRICES[item_id])
    model = ctxrec.fit(MARGIN, generate_log(24), items=items)
    item_ids = list_top_items(model)
    assert mean(PRICES[item_id] == 5 for item_id in item_ids) > 0.85
    assert item_ids.count("a1") <= 10  # the users of its genre
    model = model.with_items(create_items(lambda item_id: [PRICES[item_id] - 9] * 2))
    assert mean(PRICES[item_id] == 50 for item_id in list_top_items(model)) > 0.85


@pytest.mark.parametrize("attributes", [None, {"price": 3}, {"margin": "high"}, {"margin": -1}])
def test_catalogue_without_attribute_raises(attributes):
    items = attributes and [{"item_id": "a1", "attributes": attributes}]
    with pytest.raises(ctxrec.InputError, match=r"objective.value: .*'margin'"):
        ctxrec.fit(MARGIN, generate_log(24), items=items)
    with pytest.raises(ctxrec.InputError, match=r"objective.value: .*'margin'"):
        ctxrec.evaluate(generate_log(24), models=[MARGIN], items=items)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), st.integers(0, 99)), min_size=1))
def test_item_values_match_reference(rows):
    users, items, values = zip(*rows, strict=True)
    log = ctxrec.Interactions.from_arrays(users, items, [START] * len(rows), values=values)
    means, user_counts = [], []
    for item in sorted(set(items)):
        buyers = {user for user, other, _ in rows if other == item}
        by_user = sorted(mean(v for u, i, v in rows if (u, i) == (user, item)) for user in buyers)
        cap = by_user[-2:][0]
        means.append(mean(min(value, cap) for value in by_user))
        user_counts.append(len(buyers))
    cap = sorted(means)[math.floor(0.9 * (len(means) - 1))]
    expected = [min(m, cap) if n == 1 else m for m, n in zip(means, user_counts, strict=True)]
    assert compute_item_values(log) == pytest.approx(expected)
