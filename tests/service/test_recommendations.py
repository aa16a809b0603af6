"""GET and POST /recommendations."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from ctxrec_service.recommendations.model_cache import FALLBACK_MODEL_EVENTS
from tests.service.shop import (
    BOOKS,
    CAMPING,
    KNN,
    START,
    create_events,
    create_shop_events,
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
    put_items,
    seed_dataset,
)
from tests.support.polling import wait_until
from tests.support.processes import ServiceProcess


@pytest.fixture(scope="module")
def shop(new_api, wait_for_job):
    """A dataset whose model is never rebuilt. Tests add their own users to it."""
    return seed_dataset(new_api(timezone="Europe/Prague"), wait_for_job)


def test_model_items_precede_popular_fill(shop):
    response = get_json(shop.get("/recommendations?user_id=camper-1&n=5"))
    assert (response["model"], response["version"]) == ("default", 1)
    assert get_item_ids(response, "model") == CAMPING[1:]
    assert get_item_ids(response) == CAMPING[1:] + BOOKS[:2]
    assert get_recommendations(shop, user_id="camper-1", n=5)["items"] == response["items"]


@pytest.mark.parametrize(
    "at", ["2026-12-24T18:00", "2026-12-24 18:00", "2026-12-24T19:00+02:00", "2026-12-24T17:00Z"]
)
def test_context_is_derived_from_at_in_dataset_timezone(shop, at):
    response = get_json(
        shop.get(f"/recommendations?at={at}&context.device=mobile&context.season=spring")
    )
    assert response["context"] == {
        "hour": "18",
        "daytime": "evening",
        "day_of_week": "thursday",
        "month": "12",
        "season": "spring",
        "device": "mobile",
    }


def test_context_values_are_converted_to_strings(shop):
    context = get_recommendations(shop, context={"hour": 7, "member": True})["context"]
    assert (context["hour"], context["member"]) == ("7", "true")


def test_at_excludes_later_events(shop):
    item_ids = get_item_ids(get_recommendations(shop, user_id="camper-4", at=START + 60), "model")
    assert item_ids == ["mat", "lamp"]


def test_new_event_affects_next_response(shop):
    assert get_item_ids(get_recommendations(shop, user_id="newcomer"), "model") == []
    post_events(shop, {"user_id": "newcomer", "item_id": "tent"})
    assert get_item_ids(get_recommendations(shop, user_id="newcomer"), "model") == CAMPING[1:]


def test_request_history_matches_stored_history(shop):
    anonymous = get_recommendations(shop, history=[{"item_id": "tent"}])
    assert anonymous["items"] == get_recommendations(shop, user_id="camper-1")["items"]


def test_request_event_duplicating_stored_event_counts_once(shop):
    tent = {"item_id": "tent", "timestamp": START, "context": {"size": 2}, "rating": 4.1}
    book = {"item_id": "book-0", "event_id": "order-1"}
    post_events(shop, [{**tent, "user_id": "sender"}, {**book, "user_id": "sender"}])

    def get_score_ratio(**request):
        scores = {
            item["item_id"]: item["score"] for item in get_recommendations(shop, **request)["items"]
        }
        return scores["stove"] / scores["book-1"]

    baseline_ratio = get_score_ratio(user_id="sender")
    for history, multiplier in [
        ([tent, book], 1),
        ([{**tent, "context": {"size": "2"}, "event_type": "view"}], 1),
        ([tent, tent], 2),
        ([{**tent, "timestamp": START + 1}], 2),
        ([{"item_id": "tent", "event_id": "new"}] * 2, 2),
    ]:
        expected = baseline_ratio * multiplier
        assert get_score_ratio(user_id="sender", history=history) == pytest.approx(expected)


def test_exclude_and_candidates(shop):
    item_ids = get_recommended_ids(shop, user_id="camper-1", exclude=["stove", "book-0"], n=3)
    assert item_ids == ["mat", "lamp", "book-1"]
    item_ids = get_recommended_ids(shop, user_id="camper-1", candidates=["book-3", "lamp", "tent"])
    assert item_ids == ["lamp", "book-3"]
    assert get_recommended_ids(shop, user_id="camper-1", candidates=[]) == []


def test_exclude_event_types_allows_other_seen_items(shop):
    post_events(
        shop, create_events("buyer", ["tent"]) + create_events("buyer", ["stove"], event_type="buy")
    )
    item_ids = get_recommended_ids(shop, user_id="buyer", exclude_event_types=["buy"], n=20)
    assert "tent" in item_ids
    assert "stove" not in item_ids


def test_alias_uses_merged_history(shop):
    post_events(shop, create_events("visitor", ["tent"]) + create_events("account", ["stove"]))
    get_json(shop.post("/users/merge", json={"source": "visitor", "target": "account"}))
    assert get_item_ids(get_recommendations(shop, user_id="visitor"), "model") == ["mat", "lamp"]


@pytest.mark.parametrize(
    ("query", "status", "expected_text"),
    [
        ("usr=u", 422, "usr"),
        ("n=0", 422, '"n"'),
        ("n=501", 422, "500"),
        ("user_id=", 422, '["query", "user_id"]'),
        ("user_id=a%00b", 422, "NUL"),
        ("dataset=a%00b", 422, "NUL"),
        ("context.=x", 422, '["query", "context"'),
        ("at=yesterday", 422, "at: "),
        ("cursor=%C3%BC", 422, "cursor: invalid value"),
        ("cursor=abcd", 422, "cursor: invalid value 'abcd'"),
        ("model=missing", 404, "model 'missing'"),
        ("dataset=missing", 404, "dataset 'missing'"),
    ],
)
def test_invalid_query_error_names_the_cause(shop, query, status, expected_text):
    response = shop.get(f"/recommendations?{query}")
    assert (response.status_code, expected_text in response.text) == (status, True), response.text


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({"users": "u"}, "users"),
        ({"history": [{"item_id": "a"}, {"item_id": "a", "timestamp": "soon"}]}, "history.1"),
        ({"history": [{"item_id": "a", "user_id": "u"}]}, "user_id"),
        ({"history": [{"item_id": "a"}] * 10_001}, "10000"),
        ({"where": {"price": {"above": 3}}}, "price"),
    ],
)
def test_invalid_body_returns_422_naming_the_cause(shop, body, expected_text):
    response = shop.post("/recommendations", json=body)
    assert (response.status_code, expected_text in response.text) == (422, True), response.text


def test_concurrent_responses_match_sequential_responses(shop):
    queries = [f"user_id=reader-{n}&n={n}" for n in range(1, 9)] + ["at=never", "model=missing"]

    def get_status_and_item_ids(query):
        response = shop.get(f"/recommendations?{query}")
        return response.status_code, response.is_success and get_item_ids(response.json())

    sequential_results = list(map(get_status_and_item_ids, queries))
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(get_status_and_item_ids, queries * 10)) == sequential_results * 10


def test_fallback_model_serves_before_first_build(api):
    assert get_recommendations(api, user_id="anyone")["items"] == []
    post_events(api, create_shop_events())
    response = get_recommendations(api, user_id="reader-1", n=2)
    assert (response["version"], response["fill_reason"]) == (0, "not_built")
    assert get_item_ids(response, "popular") == ["book-1", "book-2"]
    post_events(api, [{"user_id": f"fan-{n}", "item_id": "hit"} for n in range(20)])
    assert get_recommended_ids(api, user_id="reader-1", n=1) == ["hit"]


def test_fallback_model_of_large_dataset_is_refreshed(api):
    post_events(api, create_events("crawler", [f"page-{n}" for n in range(FALLBACK_MODEL_EVENTS)]))
    [first_item_id] = get_recommended_ids(api, user_id="u", n=1)
    post_events(
        api, [{"user_id": "u", "item_id": first_item_id}, *create_events("fan", ["hit"] * 5)]
    )
    assert get_recommended_ids(api, user_id="u", n=1) != [first_item_id]
    wait_until(lambda: get_recommended_ids(api, user_id="u", n=1) == ["hit"])


def test_automatic_rebuild_is_served(new_api, wait_for_job):
    api = seed_dataset(new_api(rebuild_after_seconds=0), wait_for_job)
    get_recommendations(api, user_id="camper-4")
    post_events(api, create_events("pioneer", ["tent", "kayak"], time.time()))
    wait_until(
        lambda: "kayak" in get_item_ids(get_recommendations(api, user_id="camper-4"), "model")
    )


def test_recreated_dataset_does_not_use_cached_model(api, wait_for_job):
    assert get_recommended_ids(seed_dataset(api, wait_for_job))
    assert api.delete(f"/datasets/{api.dataset}").is_success
    assert api.get("/recommendations").status_code == 404
    get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": None}))
    assert get_recommended_ids(api) == []


def test_each_change_affects_next_response_of_other_replica(
    api, wait_for_job, server_database_url, tmp_path
):
    options = ["--port", "0", "--no-jobs", "--data-dir", tmp_path]
    env = {"CTXREC_DATABASE_URL": server_database_url}
    with ServiceProcess("serve", *options, env=env) as process:
        seed_dataset(api, wait_for_job)
        with httpx2.Client(base_url=process.url, params={"dataset": api.dataset}) as replica:

            def get_first_item():
                return get_recommended_ids(replica, user_id="camper-1", n=1)[0]

            assert get_first_item() == "stove"
            post_events(api, {"user_id": "camper-1", "item_id": "stove"})
            assert get_first_item() == "mat"
            put_items(api, [{"item_id": "mat", "available": False}])
            assert get_first_item() == "lamp"
            wait_for_job(api.put("/models/default", json={"algorithm": "popular"}))
            assert get_first_item() == "book-0"
            assert api.post("/models/default/rollback").is_success
            assert get_first_item() == "lamp"
            get_json(api.put(f"/datasets/{api.dataset}", json={"event_weights": {"view": 0}}))
            assert get_item_ids(get_recommendations(replica, user_id="camper-1"), "model") == []


def test_history_includes_contexts_for_segmented_model(api, wait_for_job):
    for device, items in [("phone", CAMPING), ("laptop", BOOKS)]:
        post_events(api, create_events(f"{device}-user", items, context={"device": device}))
        post_events(api, create_events("both", items[:1], context={"device": device}))
    by_device = {"factor": "device", "similarity": "identity", "apply_to": "history"}
    wait_for_job(api.put("/models/default", json={**KNN, "k": 3, "segmentation": by_device}))
    response = get_json(api.get("/recommendations?user_id=both&context.device=phone"))
    assert set(get_item_ids(response, "model")) == set(CAMPING[1:])


def test_openapi_documents_parameters_and_responses(api):
    spec = get_json(api.get("/openapi.json"))
    operation = spec["paths"]["/recommendations"]["get"]
    assert {"user_id", "n", "at", "context", "dataset"} <= {
        parameter["name"] for parameter in operation["parameters"]
    }
    for response in operation["responses"].values():
        reference = response.get("content", {}).get("application/json", {}).get("schema", {})
        assert (
            reference.get("$ref", "/Recommendations").split("/")[-1]
            in spec["components"]["schemas"]
        )
    assert "/Recommendations" in str(operation["responses"]["200"])
