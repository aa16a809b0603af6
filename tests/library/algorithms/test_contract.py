"""Invariants that hold for every algorithm."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.data.catalogue import Item
from tests.library.helpers import DAY, START, build_log, generate_events, get_item_ids

DECAY = {"half_life_days": 40, "apply_to": "both"}
CONFIGS = {
    "auto": {"algorithm": "auto", "repeats": False},
    "popular": {"algorithm": "popular", "half_life_days": 30},
    "item_knn": {"algorithm": "item_knn"},
    "item_knn_segmented": {
        "algorithm": "item_knn",
        "decay": DECAY,
        "segmentation": {"factor": "device", "apply_to": "both"},
    },
    "user_knn": {"algorithm": "user_knn", "k": 5},
    "user_knn_segmented": {
        "algorithm": "user_knn",
        "decay": DECAY,
        "segmentation": {"factor": "season", "apply_to": "both"},
    },
    "rating_knn": {"algorithm": "rating_knn", "window_days": 150, "previous_years": 1},
    "review_knn": {"algorithm": "review_knn", "event_types": ["purchase"], "window_days": 300},
}
EVENTS = generate_events(0, users=90, items=60, count=1_800)
ITEMS = sorted({event["item_id"] for event in EVENTS})
AT = START + 201 * DAY
REQUEST = {"at": AT, "context": {"device": "tv"}}

pytestmark = pytest.mark.parametrize("name", CONFIGS)
USER_IDS = st.sampled_from([f"u{index}" for index in range(90)])
ITEM_SUBSETS = st.lists(st.sampled_from(ITEMS), unique=True, max_size=20)


@cache
def fit_model(name, **overrides):
    return ctxrec.fit(CONFIGS[name] | overrides, build_log(EVENTS))


def get_history(user, until=AT):
    user_events = [e for e in EVENTS if e["user_id"] == user and e["timestamp"] <= until]
    return [{key: value for key, value in e.items() if key != "user_id"} for e in user_events]


def assert_same_ranking(actual, expected):
    assert [entry[:3:2] for entry in actual] == [entry[:3:2] for entry in expected]
    assert [entry[1] for entry in actual] == pytest.approx([e[1] for e in expected], rel=1e-5)


def test_configs_cover_every_algorithm_and_score_items(name):
    assert {config["algorithm"] for config in CONFIGS.values()} == ALGORITHMS.keys()
    assert fit_model(name).recommend("u1", **REQUEST)[0].source == "model"


@settings(max_examples=20)
@given(user=USER_IDS, n=st.integers(1, 70), excluded=ITEM_SUBSETS)
def test_ranking_is_full_sorted_and_omits_seen_and_excluded_items(name, user, n, excluded):
    ranking = fit_model(name).recommend(user, n, exclude=excluded, **REQUEST)

    eligible = set(ITEMS) - set(excluded) - {event["item_id"] for event in get_history(user)}
    assert len(set(get_item_ids(ranking))) == len(ranking) == min(n, len(eligible))
    assert set(get_item_ids(ranking)) <= eligible
    model_scores = [entry.score for entry in ranking if entry.source == "model"]
    assert model_scores == sorted(model_scores, reverse=True)
    assert model_scores == [entry.score for entry in ranking[: len(model_scores)]]
    assert np.isfinite(model_scores).all()


@settings(max_examples=10)
@given(user=USER_IDS)
def test_short_and_unfilled_rankings_are_prefixes(name, user):
    long_ranking = fit_model(name).recommend(user, 50, **REQUEST)

    item_ids = get_item_ids(fit_model(name).recommend(user, 4, **REQUEST))
    assert item_ids == get_item_ids(long_ranking)[:4]
    unfilled = fit_model(name, fill=False).recommend(user, 50, **REQUEST)
    assert_same_ranking(unfilled, [entry for entry in long_ranking if entry.source == "model"])


@settings(max_examples=10)
@given(user=USER_IDS, candidates=ITEM_SUBSETS)
def test_ranking_contains_exactly_the_unseen_candidates(name, user, candidates):
    ranking = fit_model(name).recommend(user, 50, candidates=[*candidates, "new"], **REQUEST)

    seen = {event["item_id"] for event in get_history(user)}
    assert sorted(get_item_ids(ranking)) == sorted({*candidates, "new"} - seen)


def test_unknown_candidates_are_ranked_while_another_item_is_unavailable(name):
    model = fit_model(name).with_items([{"item_id": ITEMS[0], "available": False}])

    ranking = model.recommend(candidates=["new", "newer", ITEMS[0]], **REQUEST)

    assert sorted(get_item_ids(ranking)) == ["new", "newer"]


def test_repeats_allow_seen_items_except_negative_ones(name):
    history = get_history("u1")
    returned = {event["item_id"] for event in history if event["event_type"] == "return"}

    ranking = fit_model(name, repeats=True).recommend("u1", 100, **REQUEST)

    assert returned
    assert set(get_item_ids(ranking)) == set(ITEMS) - returned


def test_cold_start_user_gets_full_ranking(name):
    for ranking in (
        fit_model(name).recommend(**REQUEST),
        fit_model(name).recommend("unknown", **REQUEST),
        fit_model(name).recommend(history=["never-seen"], **REQUEST),
    ):
        assert len(ranking) == 10
        assert set(get_item_ids(ranking)) <= set(ITEMS)


def test_history_is_truncated_at_request_time(name, tmp_path):
    at = START + 90 * DAY
    fit_model(name).save(tmp_path / "model.npz")
    without_log = ctxrec.Model.load(tmp_path / "model.npz")

    ranking = fit_model(name).recommend("u1", at=at)

    assert_same_ranking(
        ranking, without_log.recommend("u1", at=at, history=get_history("u1", until=at))
    )


def test_save_and_load_preserve_rankings(name, tmp_path):
    fit_model(name).save(tmp_path / "model.npz")

    loaded = ctxrec.Model.load(tmp_path / "model.npz", build_log(EVENTS))

    assert loaded.config == fit_model(name).config
    assert loaded.summary() == fit_model(name).summary()
    for user in ("u1", "u2", "unknown"):
        assert loaded.recommend(user, **REQUEST) == fit_model(name).recommend(user, **REQUEST)


def test_loaded_model_accepts_newer_log(name, tmp_path):
    fit_model(name).save(tmp_path / "model.npz")
    new_events = [{**EVENTS[0], "user_id": "new", "item_id": item} for item in ("a-new-item", "i1")]

    loaded = ctxrec.Model.load(tmp_path / "model.npz", build_log(EVENTS + new_events))

    expected = get_item_ids(fit_model(name).recommend("u1", **REQUEST))
    assert get_item_ids(loaded.recommend("u1", **REQUEST)) == expected
    batch_item_ids = loaded.recommend_many(["new"], **REQUEST)["item_id"].to_pylist()
    assert batch_item_ids == get_item_ids(loaded.recommend("new", **REQUEST))
    assert len(set(batch_item_ids) - {"i1", "a-new-item"}) == 10


def test_ranking_is_independent_of_event_order(name):
    shuffled = ctxrec.fit(CONFIGS[name], build_log(EVENTS[::-1]))

    assert_same_ranking(
        shuffled.recommend("u1", **REQUEST), fit_model(name).recommend("u1", **REQUEST)
    )


@pytest.mark.parametrize("at", [START + 60 * DAY, AT])
def test_batch_matches_concurrent_single_requests(name, at):
    model, request = fit_model(name), {**REQUEST, "at": at}
    user_ids = [*model.log.users.ids, "unknown"]

    rows = model.recommend_many(user_ids, **request).to_pylist()
    with ThreadPoolExecutor(4) as executor:
        single_rankings = list(
            executor.map(lambda user: model.recommend(user, **request), user_ids)
        )

    actual = [(row["user_id"], row["rank"]) for row in rows]
    assert actual == [(user, rank) for user in user_ids for rank in range(1, 11)]
    assert_same_ranking(
        [(row["item_id"], row["score"], row["source"]) for row in rows],
        [entry for ranking in single_rankings for entry in ranking],
    )


@pytest.mark.parametrize("user", ["u1", "u2", "unknown"])
def test_contributions_sum_to_score(name, user):
    explained = fit_model(name).recommend(user, explain=True, **REQUEST)

    assert_same_ranking(explained, fit_model(name).recommend(user, **REQUEST))
    assert len(explained) == 10
    for entry in explained:
        total = sum(part["contribution"] for part in entry.because)
        assert total == pytest.approx(entry.score, rel=1e-4, abs=1e-9)
        attributed_items = {part["item_id"] for part in entry.because if "item_id" in part}
        assert attributed_items <= {event["item_id"] for event in get_history(user)}


def test_chunked_explanation_gives_same_reasons(name, monkeypatch):
    def get_reasons():
        entries = fit_model(name).recommend("u1", explain=True, **REQUEST)
        return [reason for entry in entries for reason in entry.because]

    expected = get_reasons()
    assert expected
    monkeypatch.setattr("ctxrec.ranking.pipeline._MAX_EXPLANATION_CELLS", 1)

    for actual, reason in zip(get_reasons(), expected, strict=True):
        assert actual == reason | {"contribution": pytest.approx(reason["contribution"], rel=1e-4)}


def test_ranking_respects_availability_categories_and_caps(name):
    entries = [
        Item(item_id=item, categories=[f"c{row % 6}"], available=row % 5 > 0)
        for row, item in enumerate([*ITEMS, "no-events"])
    ]
    by_id = {entry.item_id: entry for entry in entries}
    model = fit_model(name).with_items(entries)
    filters = {"categories": ["c0", "c1", "c2"], "max_per_category": 2}

    ranking = model.recommend("u1", filters=filters, **REQUEST)

    assert all(by_id[item].available for item in get_item_ids(ranking))
    categories = [by_id[item].categories[0] for item in get_item_ids(ranking)]
    assert sorted(categories) == sorted(filters["categories"] * 2)
    table = model.recommend_many("u1", filters=filters, **REQUEST)
    assert table["item_id"].to_pylist() == get_item_ids(ranking)


def test_similar_items_exclude_query_item(name):
    ranking = fit_model(name, repeats=True).recommend(similar_to=["i1"], n=100, **REQUEST)

    assert set(get_item_ids(ranking)) == set(ITEMS) - {"i1"}


def test_item_without_events_is_not_recommended(name):
    """The vocabulary of an evaluation's training log includes items that only its targets have."""
    log = build_log(EVENTS)
    training = log.take(log.item != log.items.index["i0"])

    ranking = ctxrec.fit(CONFIGS[name], training).recommend_many(n=100, **REQUEST)

    assert set(ranking["item_id"].to_pylist()) == set(ITEMS) - {"i0"}


@pytest.mark.parametrize(
    "event_types", [[], ["purchase"], ["return"], ["impression"], ["purchase"] * 2], ids=str
)
def test_degenerate_log_can_be_fitted_saved_and_served(name, event_types, tmp_path):
    log = build_log([{**EVENTS[0], "event_type": event_type} for event_type in event_types])
    ctxrec.fit(CONFIGS[name], log, validate=False).save(tmp_path / "model.npz")
    model = ctxrec.Model.load(tmp_path / "model.npz", log)

    assert model.recommend(EVENTS[0]["user_id"], explain=True) == []
    assert len(model.recommend_many()) == 0
    expected = [EVENTS[0]["item_id"]] * ("purchase" in event_types)
    assert get_item_ids(model.recommend("other", history=["x"], explain=True)) == expected


def test_partial_fit_items_can_be_recommended_and_seen(name):
    recent = [{**EVENTS[0], "item_id": "brand-new", "event_type": "view", "timestamp": AT}]

    model = fit_model(name).update(build_log(recent))

    assert "brand-new" in get_item_ids(model.recommend("u1", 100, **REQUEST))
    item_ids = get_item_ids(model.recommend("u1", 100, history=["brand-new"], **REQUEST))
    assert "brand-new" not in item_ids
