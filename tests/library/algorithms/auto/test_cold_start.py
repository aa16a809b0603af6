"""New items and new users, on a log in which each user prefers one of ten genres."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import random_array

import ctxrec
from ctxrec.algorithms.auto.cold_start.regression import solve_ridge
from tests.library.helpers import get_item_ids, get_scores
from tests.support.logs import DAY, START, generate_genre_log

CONFIG = {"algorithm": "auto", "repeats": False}
AT = START + 701 * DAY
GENRES = "tent jazz wine golf yoga chess kayak piano sushi lego".split()  # noqa: SIM905
LOG = generate_genre_log(users=600)
NEW_IDS = [f"new-{genre}" for genre in GENRES]
GENRE_BY_ID = {f"i{n}": n // 20 for n in range(200)} | {id_: g for g, id_ in enumerate(NEW_IDS)}
USERS = [
    {
        "user_id": f"u{n}",
        "attributes": {"club": GENRES[n % 10], "email": f"u{n}@example.com", "coin": n % 7 < 3},
    }
    for n in range(600)
] + [{"user_id": "visitor", "attributes": {"club": "golf"}}]


def create_items(field="title"):
    rng = np.random.default_rng(0)
    return [
        {
            "item_id": item_id,
            field: {
                "title": f"{GENRES[genre]} x{rng.integers(3)}",
                "description": f"<p>All about {GENRES[genre]}.</p>",
                "categories": [f"Shop > {GENRES[genre]}"],
                "attributes": {"theme": GENRES[genre], "price": int(rng.integers(1, 99))},
                "embedding": 1 + np.eye(16)[genre] + rng.normal(0, 0.1, 16),
            }[field],
        }
        for item_id, genre in GENRE_BY_ID.items()
    ]


@cache
def fit_without_attributes():
    return ctxrec.fit(CONFIG, LOG)


@cache
def fit_with_attributes():
    return ctxrec.fit(
        CONFIG, LOG, items=create_items(), users=USERS, previous=fit_without_attributes()
    )


def get_genres(ranking):
    return {GENRE_BY_ID[entry.item_id] for entry in ranking}


@pytest.mark.parametrize("field", ["title", "description", "categories", "attributes", "embedding"])
def test_each_content_field_ranks_new_items(field):
    model = fit_without_attributes().with_items(create_items(field))
    history = ["i60", "i62", "i65"]
    [best] = model.recommend(n=1, at=AT, history=history, candidates=NEW_IDS)
    assert (best.item_id, best.source) == ("new-golf", "model")
    for query in ({"similar_to": "new-golf"}, {"history": ["new-golf"]}):
        ranking = model.recommend(n=3, at=AT, **query)
        assert get_genres(ranking) == {3}
        assert {entry.source for entry in ranking} == {"model"}


def test_item_added_after_the_fit_is_similar_and_boostable(tmp_path):
    fit_with_attributes().save(tmp_path / "model.npz")
    items = create_items()
    launch = {"item_id": "launch", "title": items[60]["title"], "attributes": {"launch": True}}
    model = ctxrec.Model.load(tmp_path / "model.npz").with_items([*items, launch])
    assert "launch" in get_item_ids(model.recommend(similar_to="i60", n=5, at=AT))
    assert "launch" not in get_item_ids(model.recommend(similar_to="i0", at=AT))

    def recommend(history, factor):
        boosts = [{"where": {"launch": True}, "factor": factor}]
        return get_item_ids(model.recommend(history=history, at=AT, filters={"boosts": boosts}))

    assert "launch" not in recommend(["i60", "i62"], 1)
    assert "launch" in recommend(["i60", "i62"], 20)
    assert recommend([], 1e5)[0] == "launch"


def test_behaviour_outweighs_content_once_item_has_enough_users():
    events = [
        {"user_id": f"fan{n}", "item_id": item_id, "timestamp": AT - 900 + 10 * n + step}
        for n in range(12)
        for step, item_id in enumerate([f"i{n % 4}", "new-golf", f"i{4 + n % 4}"])
    ]
    model = fit_with_attributes()
    after_one = model.update(pd.DataFrame(events[1:2]))
    assert get_genres(after_one.recommend(similar_to="new-golf", n=5, at=AT)) == {3}
    after_many = model.update(pd.DataFrame(events))
    assert get_genres(after_many.recommend(similar_to="new-golf", n=3, at=AT)) == {0}


def test_many_new_items_do_not_displace_known_items_in_default_lists():
    items = create_items()
    copies = [{**items[n % 200], "item_id": f"copy{n}"} for n in range(5_000)]
    model = fit_with_attributes().with_items(items + copies)
    user_ids = [f"u{n}" for n in range(100)]
    item_ids = model.recommend_many(user_ids, at=AT)["item_id"].to_pylist()
    assert len(item_ids) == 1_000 and not [id_ for id_ in item_ids if id_.startswith("copy")]
    similar = get_item_ids(model.recommend(similar_to="i60", at=AT))
    assert 1 <= sum(not item_id.startswith("i") for item_id in similar) <= 5


def test_catalogue_without_text_changes_no_score():
    model = fit_without_attributes().with_items([{"item_id": item_id} for item_id in GENRE_BY_ID])
    expected = get_scores(fit_without_attributes(), "u1", at=AT) | dict.fromkeys(NEW_IDS, 0)
    assert get_scores(model, "u1", at=AT) == expected
    assert model.summary()["content"] is None


def test_embedding_of_another_length_is_rejected():
    items = [{"item_id": "a", "embedding": [1, 2]}, {"item_id": "b", "embedding": [1, 2, 3]}]
    with pytest.raises(ctxrec.InputError, match=r"item 'b' has length 3.* length 2"):
        ctxrec.fit(CONFIG, LOG, items=items)


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "jsonl"])
def test_frames_and_files_equal_dicts(form, tmp_path):
    fields = map(create_items, ("title", "description", "embedding"))
    items = [first | second | third for first, second, third in zip(*fields, strict=True)]
    source = frame = pd.DataFrame(items)
    if form != "frame":
        source = tmp_path / f"items.{form}"
        options = {"orient": "records", "lines": True} if form == "jsonl" else {"index": False}
        getattr(frame, f"to_{form.removesuffix('l')}")(source, **options)
    actual, expected = (
        get_scores(fit_with_attributes().with_items(each), similar_to="new-golf", at=AT)
        for each in (source, items)
    )
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    "query",
    [
        {"user_id": "u3", "n": 150},
        {"user_id": "u3", "candidates": [*NEW_IDS, "i1", "i79", "unknown"]},
        {"history": ["new-golf"]},
        {"similar_to": "i60"},
        {"similar_to": "new-golf"},
        {"user_id": "visitor"},
        {"user_id": "visitor", "history": ["i1"], "n": 40},
    ],
)
def test_reasons_sum_to_scores_and_survive_storage(query, tmp_path):
    model = fit_with_attributes()
    ranking = model.recommend(at=AT, explain=True, **query)
    for entry in ranking:
        assert sum(reason["contribution"] for reason in entry.because) == pytest.approx(entry.score)
    model.save(tmp_path / "model.npz")
    loaded = ctxrec.Model.load(tmp_path / "model.npz", LOG, users=USERS)
    assert loaded.recommend(at=AT, explain=True, **query) == ranking


def test_user_attributes_apply_only_to_short_histories():
    model = fit_with_attributes()
    ranking = model.recommend("visitor", n=5, at=AT, explain=True)
    assert get_genres(ranking) == {3} and ranking[0].source == "model"
    assert ranking[0].because[0]["context"] == {"user.club": "golf"}
    assert get_genres(model.recommend(n=5, at=AT, user_attributes={"club": "jazz"})) == {1}
    assert model.recommend(at=AT, user_attributes={"club": "other"}) == model.recommend(at=AT)
    history = [f"i{n}" for n in range(5)]
    expected = model.recommend(at=AT, history=history)
    assert model.recommend("visitor", at=AT, history=history) == expected
    item_ids = model.recommend_many(["visitor"], n=5, at=AT)["item_id"].to_pylist()
    assert item_ids == get_item_ids(ranking)


def test_rare_and_uninformative_attributes_are_not_stored():
    model = fit_with_attributes()
    assert model.summary()["user_attributes"] == ["club"]
    assert "example.com" not in str(model.to_arrays()[0])


def test_evaluation_ranks_items_that_only_the_catalogue_describes():
    # The test period's users see one new item, and then another of the same genre.
    late = [
        (f"late{n}", f"{prefix}-{GENRES[n % 10]}", AT + 60 * n + step)
        for n in range(100)
        for step, prefix in enumerate(["new", "newer"])
    ]
    early = [(f"u{n // 3}", f"i{n % 200}", START + n * 600) for n in range(600)]
    log = pd.DataFrame(early + late, columns=["user_id", "item_id", "timestamp"])
    items = create_items()
    items += [{**item, "item_id": item["item_id"].replace("new", "newer")} for item in items[200:]]
    plan = {"models": [CONFIG], "protocol": {"kind": "time_split", "cut": AT}, "controls": False}
    without_catalogue, with_catalogue = (
        ctxrec.evaluate(log, plan, items=each, n=10) for each in (None, items)
    )
    # Each user's first case has no history.
    assert without_catalogue.runs[0].metrics["recall"] == 0
    assert with_catalogue.runs[0].metrics["recall"] == 0.5
    assert without_catalogue.data.digest != with_catalogue.data.digest


def test_ridge_equals_the_normal_equations():
    rng = np.random.default_rng(0)
    sparse, dense = random_array((8, 6), density=0.4, rng=rng).tocsr(), rng.normal(size=(8, 2))
    targets, weights = rng.normal(size=(8, 3)), rng.random((8, 3))
    features = np.hstack([sparse.toarray(), dense])
    expected = [
        np.linalg.solve(features.T * weight @ features + np.eye(8), features.T @ (weight * target))
        for target, weight in zip(targets.T, weights.T, strict=True)
    ]
    np.testing.assert_allclose(solve_ridge(sparse, dense, targets, weights).T, expected, 1e-4)
