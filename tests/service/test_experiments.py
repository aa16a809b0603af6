"""Traffic splits and online results."""

import time

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from ctxrec_service.experiments.impressions import COHORT_COUNT
from ctxrec_service.experiments.intervals import estimate_mean, estimate_rate
from tests.service.shop import get_json, get_recommendations, post_events, seed_dataset

USERS = [{"user_id": f"user-{number}", "n": 1} for number in range(1_000)]


@pytest.fixture
def shop(api, wait_for_job):
    seed_dataset(api, wait_for_job)
    wait_for_job(api.put("/models/rival", json={"algorithm": "popular"}))
    return api


def get_assigned_models(api):
    return [
        response["model"] for response in get_json(api.post("/recommendations/batch", json=USERS))
    ]


def post_click(api, recommendation_id):
    event = {"user_id": "u", "item_id": recommendation_id}
    post_events(api, event | {"recommendation_id": recommendation_id})


def test_user_assignment_is_stable(shop):
    split = get_json(shop.put("/experiments/split", json={"shares": {"default": 80, "rival": 20}}))
    assert get_json(shop.get("/experiments/split")) == split
    before = get_assigned_models(shop)
    assert 150 < before.count("rival") < 250
    assert [get_recommendations(shop, **user)["model"] for user in USERS[:20]] == before[:20]
    assigned_user = USERS[before.index("rival")]
    assert get_recommendations(shop, **assigned_user, model="default")["model"] == "default"
    get_json(
        shop.post("/users/merge", json={"source": "visitor", "target": assigned_user["user_id"]})
    )
    assert get_recommendations(shop, user_id="visitor")["model"] == "rival"
    get_json(shop.put("/experiments/split", json={"shares": {"default": 50, "rival": 50}}))
    assert ("rival", "default") not in zip(before, get_assigned_models(shop), strict=True)
    assert shop.delete("/models/rival").status_code == 409
    assert "rival" in get_assigned_models(shop)
    for _ in range(2):
        assert shop.delete("/experiments/split").status_code == 204
    assert get_json(shop.get("/experiments/split")) == {"shares": {}, "started_at": None}
    assert set(get_assigned_models(shop)) == {"default"}
    assert shop.delete("/models/rival").is_success


def test_split_requires_version_and_waits_for_first_build(shop):
    shop.put("/models/broken", json={"algorithm": "rating_knn"})
    response = shop.put("/experiments/split", json={"shares": {"default": 1, "broken": 1}})
    assert response.status_code == 422
    assert "'broken' has no version" in response.text
    shop.put("/models/new", json={"algorithm": "popular"})
    get_json(shop.put("/experiments/split", json={"shares": {"new": 1}}))
    assert get_recommendations(shop, user_id="u")["version"] == 1


def test_results_are_separated_by_split(shop):
    def start_split(**shares):
        return get_json(shop.put("/experiments/split", json={"shares": shares}))["started_at"]

    def serve_lists(count):
        return [
            get_recommendations(shop, user_id=f"user-{index}")["recommendation_id"]
            for index in range(count)
        ]

    def get_counts(**period):
        results = get_json(shop.get("/experiments/results", params=period))["results"]
        return [sum(result[name] for result in results) for name in ("lists", "clicks")]

    first = start_split(default=1, rival=1)
    first_ids = serve_lists(7)
    assert start_split(rival=1, default=1.0) == first
    second = start_split(default=2, rival=1)
    assert get_counts() == get_counts(since=second) == [0, 0]
    post_click(shop, first_ids[0])
    for recommendation_id in serve_lists(5)[:2]:
        post_click(shop, recommendation_id)
    assert get_counts() == get_counts(since=second) == [5, 2]
    shop.delete("/experiments/split")
    assert get_counts() == [5, 2]
    third = start_split(default=2, rival=1)
    serve_lists(3)
    assert get_counts() == get_counts(since=third) == [3, 0]
    assert get_counts(since=first, until=second) == [7, 1]
    assert get_counts(since=first) == [15, 3]


@pytest.mark.parametrize("shares", [{}, {"default": 0}, {"default": -1}, {"missing": 1}])
def test_invalid_split_returns_422(api, shares):
    assert api.put("/experiments/split", json={"shares": shares}).status_code == 422


def test_events_are_attributed_to_model_and_version(shop, wait_for_job):
    def post_feedback(response, *event_types):
        fields = {
            "user_id": "u",
            "item_id": "i",
            "recommendation_id": response["recommendation_id"],
        }
        post_events(shop, [{**fields, "event_type": event_type} for event_type in event_types])

    first, second, third, _ = (
        get_recommendations(shop, user_id=f"user-{index}") for index in range(4)
    )
    wait_for_job(shop.put("/models/default", json={"algorithm": "popular"}))
    post_feedback(first, "click", "view", "purchase")
    post_feedback(second, "click")
    post_feedback(third, "dislike")
    post_feedback(get_recommendations(shop), "click")
    post_feedback(get_recommendations(shop, model="rival"), "basket")
    post_feedback({"recommendation_id": "from-elsewhere"}, "purchase")
    get_json(shop.get("/similar?item_id=tent"))

    def get_counts(outcome):
        return outcome["lists"], outcome["clicks"], outcome["conversions"]

    results = get_json(shop.get("/experiments/results"))["results"]
    assert {(result["model"], result["traffic"]): get_counts(result) for result in results} == {
        ("default", "direct"): (5, 3, 1),
        ("default", "similar"): (1, 0, 0),
        ("rival", "direct"): (1, 1, 0),
    }
    actual = [(version["version"], get_counts(version)) for version in results[0]["versions"]]
    assert actual == [(2, (1, 1, 0)), (1, (4, 2, 1))]
    rate = results[0]["click_rate"]
    assert 0 < rate["low"] < rate["rate"] == 0.6 < rate["high"] < 1
    baskets = get_json(shop.get("/experiments/results?conversion_types=basket"))["results"]
    assert [result["conversions"] for result in baskets] == [0, 1, 0]
    assert get_json(shop.get(f"/experiments/results?since={time.time() + 7_200}"))["results"] == []


def test_recreated_model_does_not_inherit_results(shop, wait_for_job):
    def serve_list():
        return get_recommendations(shop, model="rival", user_id="u")["recommendation_id"]

    def get_counts():
        results = get_json(shop.get("/experiments/results"))["results"]
        return [(result["model"], result["lists"], result["clicks"]) for result in results]

    old_ids = [serve_list() for _ in range(3)]
    post_click(shop, old_ids[0])
    assert shop.delete("/models/rival").is_success
    assert get_counts() == [("rival", 3, 1)]
    wait_for_job(shop.put("/models/rival", json={"algorithm": "popular"}))
    assert get_counts() == []
    new_ids = [serve_list() for _ in range(2)]
    post_click(shop, old_ids[1])
    assert get_counts() == [("rival", 2, 0)]
    post_click(shop, new_ids[0])
    assert get_counts() == [("rival", 2, 1)]


def test_interval_equals_wilson_for_identical_cohorts():
    actual = estimate_rate([3] * COHORT_COUNT, [40] * COHORT_COUNT)
    expected = binomtest(3 * COHORT_COUNT, 40 * COHORT_COUNT).proportion_ci(method="wilson")
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), abs=1e-5)


def test_interval_coverage_with_many_impressions_per_user():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(400):
        cohorts = rng.integers(COHORT_COUNT, size=300)
        clicks = rng.binomial(50, rng.beta(0.5, 4.5, size=300))
        rate = estimate_rate(np.bincount(cohorts, clicks), np.bincount(cohorts) * 50)
        covered_count += rate.low <= 0.1 <= rate.high
    assert covered_count >= 0.92 * 400


def test_results_by_scenario_include_revenue(shop):
    def serve_list(*events, **request):
        response = get_recommendations(shop, user_id="u", **request)
        fields = {
            "user_id": "u",
            "item_id": "i",
            "recommendation_id": response["recommendation_id"],
        }
        post_events(shop, [fields | {"event_type": kind, "value": value} for kind, value in events])

    def get_totals(outcome):
        return [outcome[name] for name in ("lists", "clicks", "conversions", "revenue")]

    for name in ("home", "m1"):
        get_json(shop.put(f"/scenarios/{name}", json={}))
    serve_list(("view", 99), ("purchase", 0.1), ("Purchase", 0.2), scenario="home")
    serve_list(("purchase", 5), ("purchase", None), scenario="home", model="rival")
    serve_list(("impression", None), scenario="home")
    serve_list(("click", None), scenario="m1")
    serve_list(("purchase", 7))

    scenarios = get_json(shop.get("/experiments/results"))["scenarios"]
    assert {outcome["scenario"]: get_totals(outcome) for outcome in scenarios} == {
        None: [1, 1, 1, 7],
        "home": [3, 2, 2, 5.3],
        "m1": [1, 1, 0, 0],
    }
    results = get_json(shop.get("/experiments/results?scenario=home"))["results"]
    actual = {outcome["model"]: get_totals(outcome) for outcome in results}
    assert actual == {"default": [2, 1, 1, 0.3], "rival": [1, 1, 1, 5]}
    assert results[0]["revenue_per_list"]["rate"] == pytest.approx(0.15)
    page = shop.get("/dashboard/models").text
    assert "Online results by scenario" in page
    assert "5.30" in page


def test_revenue_interval_of_equal_cohorts_is_t_interval():
    totals = np.random.default_rng(0).gamma(9, 30, COHORT_COUNT)
    estimate = estimate_mean(totals.tolist(), [50] * COHORT_COUNT)
    expected = ttest_1samp(totals / 50, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), rel=1e-4)
