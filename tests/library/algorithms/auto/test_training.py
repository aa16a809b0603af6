"""`auto` learns the patterns in synthetic logs, and is robust to noise and degenerate data."""

import time
from functools import cache

import numpy as np
import pytest

import ctxrec
from ctxrec.evaluation.cases import Cases
from tests.library.helpers import get_item_ids
from tests.support.logs import DAY, START, generate_genre_columns

AUTO = {"algorithm": "auto"}
create_log = ctxrec.Interactions.from_arrays


@cache
def fit_genre_model(device_effect):
    return ctxrec.fit(AUTO, create_log(**generate_genre_columns(device_effect=device_effect)))


def evaluate_recalls(log, *baselines, protocol="time_split", **overrides):
    models = [config | overrides for config in (AUTO, *baselines)]
    report = ctxrec.evaluate(log, models=models, protocol=protocol, controls=False)
    return [run.metrics["recall"] for run in report.runs]


def get_significant_names(model, summary_key):
    return [ablation["name"] for ablation in model.summary()[summary_key] if ablation["certain"]]


def test_context_effect_is_detected_summarized_and_applied():
    model = fit_genre_model(0.9)
    assert get_significant_names(model, "factors") == ["device"]
    assert any("device" in sentence for sentence in model.summary()["plain"])
    for device, parity in ("mobile", 1), ("desktop", 0):
        ranking = model.recommend(history=["i0"], n=5, context={"device": device}, explain=True)
        assert [int(entry.item_id[1:]) % 2 for entry in ranking] == [parity] * 5
        assert {"device": device} in [reason.get("context") for reason in ranking[0].because]


def test_no_factor_is_significant_without_context_effect():
    model = fit_genre_model(0)
    assert get_significant_names(model, "factors") == []
    assert "No context factor" in model.summary()["plain"][-1]


def test_noise_and_high_cardinality_context_keys_preserve_recall():
    columns, rng = generate_genre_columns(), np.random.default_rng(1)
    count = len(columns["user_ids"])
    noise = {f"key{size}": rng.integers(size, size=count) for size in (2, 30, 300, 10_000)}
    [clean_recall] = evaluate_recalls(create_log(**columns))
    [noisy_recall] = evaluate_recalls(create_log(**columns | {"context": noise}))
    assert noisy_recall > 0.95 * clean_recall


def test_fit_is_deterministic():
    header, arrays = fit_genre_model(0).to_arrays()
    refitted_header, refitted_arrays = ctxrec.fit(
        AUTO, create_log(**generate_genre_columns(device_effect=0))
    ).to_arrays()
    assert header == refitted_header
    assert all(np.array_equal(arrays[name], refitted_arrays[name]) for name in arrays)


def test_warm_start_keeps_weights_and_includes_new_events():
    columns = generate_genre_columns(device_effect=0.9)
    columns["item_ids"] = [item.replace("i3", "new3") for item in columns["item_ids"]]
    rebuilt = ctxrec.fit(AUTO, create_log(**columns), previous=fit_genre_model(0.9))
    assert rebuilt.summary()["validation"] == fit_genre_model(0.9).summary()["validation"]
    assert any(
        item.startswith("new3") for item in get_item_ids(rebuilt.recommend(history=["new30"]))
    )


def test_item_transitions_are_learned():
    rng = np.random.default_rng(0)
    position = np.tile(np.arange(3), 2_000)
    user = np.repeat(np.arange(2_000), 3)
    item = (rng.integers(150, size=2_000)[user] + 7 * position) % 150
    model = ctxrec.fit(AUTO, create_log(user, item, START + user * 600 + position * 30))
    assert [get_item_ids(model.recommend(history=[n], n=1)) for n in (0, 50)] == [["7"], ["57"]]
    assert get_item_ids(model.recommend(history=[100, 20], n=1)) == ["27"]


def generate_news_log(users=3_000):
    """Returns a log in which every item is popular for a few hours, among all users."""
    rng = np.random.default_rng(0)
    hour = np.repeat(rng.random(users * 2) * 400, 2) + rng.random(users * 4) / 10
    story = np.floor(hour - rng.exponential(4, len(hour))).astype(int)
    return create_log(np.repeat(np.arange(users), 4), story, START + hour * 3_600)


def test_trending_item_is_recommended_after_partial_fit():
    model = ctxrec.fit(AUTO, generate_news_log())
    now = model.log.newest_timestamp + 600
    assert int(get_item_ids(model.recommend("5", at=now))[0]) > 380
    updated = model.update(
        create_log(range(10**6, 10**6 + 30), ["breaking"] * 30, now - np.arange(30))
    )
    assert "breaking" in get_item_ids(updated.recommend("5", at=now))
    assert "breaking" in get_item_ids(updated.recommend("unknown", at=now))


@pytest.mark.parametrize(
    ("user_prefix", "burst_user_count"), [("u", 12), ("new", 60), ("new", 2_000)]
)
@pytest.mark.parametrize("days_later", [0, 3_000])
@pytest.mark.parametrize("users", [1_500, 10])
def test_burst_is_recommended_without_bursts_in_training_data(
    users, days_later, user_prefix, burst_user_count
):
    model = (
        fit_genre_model(0)
        if users > 10
        else ctxrec.fit(AUTO, create_log(**generate_genre_columns(users=users)))
    )
    now = min(model.log.newest_timestamp + 600 + days_later * DAY, time.time())
    updated = model.update(
        create_log(
            [f"{user_prefix}{user}" for user in range(burst_user_count)],
            ["breaking"] * burst_user_count,
            now - np.arange(burst_user_count) % 60,
        )
    )
    for user in "unknown", "u1", "u2", "u3":
        by_item_id = {
            entry.item_id: entry for entry in updated.recommend(user, at=now + 60, explain=True)
        }
        assert "popularity" in [reason["kind"] for reason in by_item_id["breaking"].because]
    if user_prefix == "new":  # known users do link the item to others
        similar = updated.recommend(similar_to="i0", at=now + 60)
        assert ("breaking", "model") not in [(entry.item_id, entry.source) for entry in similar]


def test_single_user_cannot_trigger_burst():
    model = fit_genre_model(0)
    now = model.log.newest_timestamp + 600
    spammed = model.update(
        create_log(["bot"] * 3_000, ["spam"] * 3_000, now - np.arange(3_000) / 10)
    )
    for user in "unknown", "u1", "u2":
        assert "spam" not in get_item_ids(spammed.recommend(user, at=now))


def test_single_user_cannot_trigger_burst_with_high_weight_or_repeated_events():
    settings = {"event_weights": {"purchase": 500}}
    model = ctxrec.fit(AUTO, create_log(**generate_genre_columns(), settings=settings))
    now = model.log.newest_timestamp + 600
    users, items = [*range(99), "bot"], [*(f"i{n % 50}" for n in range(99)), "spam"]
    event_types = [*["view"] * 99, "purchase"]
    model = model.update(
        create_log(users, items, [now] * 100, event_types=event_types, settings=settings)
    )
    for second in range(40):
        model = model.update(create_log(["bot"], ["spam"], [now + second]))
    scores = {entry.item_id: entry.score for entry in model.recommend("unknown", at=now + 40)}
    assert scores.get("spam", 0) < 0.05


def test_long_inactive_items_are_still_scored():
    model = ctxrec.fit(AUTO, create_log(["a", "a", "b", "b"], ["x", "y", "x", "y"], [1, 2, 3, 4]))
    later = model.update(create_log(["c"], ["z"], [START]))
    assert later.recommend(history=["x"], n=1, at=START)[0][::2] == ("y", "model")


def test_context_key_missing_from_requests_preserves_recall():
    columns = generate_genre_columns() | {"ratings": None}
    log = create_log(**columns)
    shelves = [f"s{int(item[1:]) // 20}" for item in columns["item_ids"]]
    with_key = create_log(**columns | {"context": {"shelf": shelves}})
    cut = np.quantile(log.time, 0.9)
    rows = np.flatnonzero(log.time >= cut)
    queries = Cases.from_events(log, rows).queries

    def compute_recall(full_log):
        rankings = ctxrec.fit(AUTO, full_log.take(full_log.time < cut)).rank(queries, 10)
        return (rankings.item == log.item[rows, None]).any(axis=1).mean()

    assert compute_recall(with_key) > 0.95 * compute_recall(log)


@pytest.mark.parametrize("feedback_column", ["ratings", "event_types"])
def test_strong_feedback_outweighs_views(feedback_column):
    """60% of events are in random genres, so only feedback identifies the preferred genre."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(2_500), 6)
    is_preferred = rng.random(len(user)) < 0.4
    item = np.where(is_preferred, user % 20, rng.integers(20, size=len(user))) * 10
    feedback = {
        "ratings": np.where(is_preferred, 5, 2),
        "event_types": np.where(is_preferred, "purchase", "view"),
    }
    times = START + rng.integers(300 * DAY, size=len(user))
    log = create_log(
        user,
        item + rng.integers(10, size=len(user)),
        times,
        **{feedback_column: feedback[feedback_column]},
    )
    model = ctxrec.fit(AUTO, log)
    for liked, viewed in (30, 70), (70, 30):
        history = [
            {"item_id": liked, "rating": 5, "event_type": "purchase"},
            {"item_id": viewed, "rating": 2, "event_type": "view"},
        ]
        ranking = model.recommend(history=history, n=5, at=START + 300 * DAY)
        assert [int(item) // 10 for item in get_item_ids(ranking)].count(liked // 10) >= 3


def test_small_log_uses_default_weights_and_cooccurrence():
    user = np.repeat(np.arange(25), 2)
    item = user % 5 * 2 + np.arange(50) % 2
    model = ctxrec.fit(AUTO, create_log(user, item, START + np.arange(50)))
    assert model.summary()["validation"] is None
    assert "too few events" in model.summary()["plain"][0]
    ranking = model.recommend(history=[4], n=4)
    assert ranking[0].item_id == "5"
    assert [entry.source for entry in ranking] == ["model", *["popular"] * 3]


def test_default_weights_serve_unless_trained_weights_are_better():
    """Each item co-occurs with one other, which trained and default weights both rank first."""
    user = np.repeat(np.arange(2_000), 2)
    item = user % 20 * 2 + np.arange(4_000) % 2
    model = ctxrec.fit(AUTO, create_log(user, item, np.full(4_000, START)))
    assert model.summary()["validation"]["serving"] == "simple"
    assert get_item_ids(model.recommend(history=[4], n=1)) == ["5"]


@pytest.mark.parametrize(
    ("description", "options", "resolution_seconds", "protocol"),
    [
        ("constant timestamps", {"users": 4_000}, 10**9, "last_of_each_user"),
        ("daily timestamps", {"days": 60}, DAY, "time_split"),
        ("short sessions", {"users": 6_000, "sessions": 1, "session_length": 2.5}, 1, "time_split"),
        ("baskets", {"users": 200, "items": 2_000, "session_length": 20}, 3_600, "time_split"),
    ],
)
def test_recall_matches_baselines_on_varied_logs(
    description, options, resolution_seconds, protocol
):
    columns = generate_genre_columns(**options) | {"ratings": None}
    columns["timestamps"] = columns["timestamps"] // resolution_seconds * resolution_seconds
    baseline_configs = {"algorithm": "item_knn"}, {"algorithm": "popular"}
    auto_recall, *baseline_recalls = evaluate_recalls(
        create_log(**columns), *baseline_configs, protocol=protocol
    )
    assert auto_recall > 0.97 * max(baseline_recalls), description


def test_repeat_consumption_is_learned():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(1_200), 20)
    favourite_items = rng.integers(500, size=(1_200, 2))[user, rng.integers(2, size=len(user))]
    item = np.where(rng.random(len(user)) < 0.6, favourite_items, rng.integers(500, size=len(user)))
    log = create_log(user, item, START + rng.integers(100 * DAY, size=len(user)))
    model = ctxrec.fit(AUTO | {"repeats": True}, log)
    assert get_significant_names(model, "signals")[0] == "repeats"
    days = enumerate([8, 1, 9, 8, 2, 9, 8, 9, 3])
    history = [{"item_id": item, "timestamp": START + day * 11 * DAY} for day, item in days]
    ranking = model.recommend(history=history, n=2, at=START + 100 * DAY)
    assert set(get_item_ids(ranking)) == {"8", "9"}


def test_long_ranking_extends_shorter_ones_without_duplicates():
    model = ctxrec.fit(
        AUTO, create_log(**generate_genre_columns(users=400, items=3_000, session_length=8))
    )
    rankings = {n: model.recommend("u3", n=n, at=START + 700 * DAY) for n in (10, 300, 700, 1_500)}
    longest = get_item_ids(rankings[1_500])
    assert len(set(longest)) == 1_500
    assert all(get_item_ids(ranking) == longest[:n] for n, ranking in rankings.items())
    scored = model.recommend("u3", n=600, candidates=longest[-600:])
    assert {entry.source for entry in scored} == {"model"}


def test_newest_period_with_only_new_users_is_not_a_fold():
    columns = generate_genre_columns(users=600)
    count, end = len(columns["user_ids"]) // 7, max(columns["timestamps"])
    log = ctxrec.Interactions.from_arrays(
        [*columns["user_ids"], *(f"new-{index}" for index in range(count))],
        [*columns["item_ids"], *columns["item_ids"][:count]],
        [*columns["timestamps"], *(end + 60 * np.arange(1, count + 1))],
    )
    model = ctxrec.fit({"algorithm": "auto"}, log)
    assert model.summary()["validation"]["cases"] > 0
    assert len(model.recommend("u1")) == 10
