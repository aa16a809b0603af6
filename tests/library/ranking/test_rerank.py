"""`Model.rerank` permutes its input."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from tests.library.helpers import build_log, generate_events, get_item_ids

LOG = build_log(generate_events(1))
KNOWN_IDS = sorted({LOG.items.ids[item] for item in LOG.filter_positive().item})
ITEM_IDS = st.lists(st.sampled_from([*KNOWN_IDS, "new-1", "new-2", "new-3"]), max_size=25)


@cache
def fit_model(algorithm):
    items = [{"item_id": "new-1", "categories": ["sale"]}, {"item_id": "i3", "available": False}]
    return ctxrec.fit({"algorithm": algorithm}, LOG).with_items(items)


@pytest.mark.parametrize("algorithm", ["auto", "item_knn", "popular", "rating_knn"])
@settings(max_examples=30)
@given(item_ids=ITEM_IDS, user_id=st.sampled_from(["u1", "u2", "u3"]))
def test_known_items_are_sorted_by_score_around_unknown_ones(algorithm, item_ids, user_id):
    # Without its category, `new-1` has no content score.
    model = fit_model(algorithm).with_items([{"item_id": "i3", "available": False}])
    distinct_ids = list(dict.fromkeys(item_ids))
    ranking = model.with_items([]).recommend(
        user_id, 100, candidates=item_ids, exclude_event_types=[]
    )
    scores = {entry.item_id: entry.score for entry in ranking if entry.source == "model"}
    known_ids = [id_ for id_ in distinct_ids if id_ in KNOWN_IDS]
    sorted_ids = iter(sorted(known_ids, key=lambda id_: -scores.get(id_, 0)))
    expected = [next(sorted_ids) if id_ in KNOWN_IDS else id_ for id_ in distinct_ids]
    assert get_item_ids(model.rerank(item_ids, user_id)) == expected


@pytest.mark.parametrize("algorithm", ["auto", "item_knn"])
def test_user_without_history_gets_the_given_order(algorithm):
    item_ids = ["i9", "new-2", "i0", "i20", "i1"]
    assert get_item_ids(fit_model(algorithm).rerank(item_ids, "unknown")) == item_ids


@pytest.mark.parametrize("user_id", ["u1", None])
def test_boost_moves_an_item_that_has_no_events(user_id):
    boosts = [{"categories": ["sale"], "factor": 1e6}]
    ranking = fit_model("auto").rerank(["i0", "i1", "new-1", "i2", "i5"], user_id, boosts=boosts)
    assert ranking[0].item_id == "new-1"
