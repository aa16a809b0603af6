"""Large requests give the same results as small ones, and invalid ones are rejected early."""

import json

import pytest

from ctxrec_service.http.json_scanning import MAX_JSON_VALUES, MAX_OBJECT_KEYS
from ctxrec_service.http.routing import CHUNK_BYTES
from ctxrec_service.items.validation import MAX_REQUEST_NAMES
from ctxrec_service.recommendations.history_loader import MAX_BATCHED_EVENTS
from tests.service.shop import (
    BOOKS,
    CAMPING,
    create_events,
    get_json,
    get_recommendations,
    post_events,
    put_items,
)

JSON_HEADERS = {"Content-Type": "application/json"}
BATCH_PATH = "/recommendations/batch"
NULLS = [None] * 100_000


def test_batch_of_long_histories_matches_single_requests(shop):
    # Only the last event excludes its item, so a truncated history changes the list.
    for user_id, item_ids in [("long-1", CAMPING), ("long-2", BOOKS)]:
        post_events(
            shop, create_events(user_id, [item_ids[0]] * MAX_BATCHED_EVENTS + [item_ids[1]])
        )
    requests = [
        {"user_id": "long-1"},
        {"user_id": "long-1", "n": 3},
        {"user_id": "long-2"},
        {"user_id": "reader-2", "exclude": ["book-2"] * (CHUNK_BYTES // 200)},
        {"history": [{"item_id": "tent"}]},
    ]
    expected = [get_recommendations(shop, **request)["items"] for request in requests]
    actual = get_json(shop.post(BATCH_PATH, json=requests * 40))
    assert [response["items"] for response in actual] == expected * 40
    assert len({response["recommendation_id"] for response in actual}) == 200


def test_batch_response_larger_than_memory_buffer_is_complete(api):
    put_items(api, [{"item_id": index, "title": "é\n" * 2_000} for index in range(10)])
    expected = get_recommendations(api)["items"]
    response = api.post(BATCH_PATH, json=[{}] * 100)
    assert len(response.content) > 8_000_000
    assert [ranked["items"] for ranked in get_json(response)] == [expected] * 100


def test_batch_error_in_later_chunk_reports_index_and_records_no_metrics(api):
    def get_served_item_metrics():
        lines = api.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("ctxrec_recommended_items")]

    post_events(api, create_events("u1", CAMPING))
    get_recommendations(api)
    before = get_served_item_metrics()
    large = {"exclude": ["x" * 200] * (CHUNK_BYTES // 200)}
    assert "request 2: at" in api.post(BATCH_PATH, json=[large, large, {"at": "x"}]).text
    [error] = api.post(BATCH_PATH, json=[large, large, {"n": 0}]).json()["detail"]
    assert error["loc"] == ["body", 2, "n"]
    assert get_served_item_metrics() == before != []


def test_items_in_several_chunks_merge_in_order_and_are_stored_atomically(api):
    padding = [{"item_id": "mat", "title": "x" * 4_000}] * (CHUNK_BYTES // 2_000)
    first = {"item_id": "tent", "title": "Old", "categories": ["camping"]}
    invalid = {"item_id": "tent", "available_from": "x"}
    assert f"row {len(padding) + 1}" in api.put("/items", json=[first, *padding, invalid]).text
    names = [
        {"item_id": index, "categories": [f"{index}-{name}" for name in range(1_000)]}
        for index in range(MAX_REQUEST_NAMES // 1_000 + 1)
    ]
    assert f"more than {MAX_REQUEST_NAMES:,}" in api.put("/items", json=names).text
    assert get_json(api.get("/items"))["items"] == []

    changes = [first, *padding, {"item_id": "tent", "title": "New"}]
    assert put_items(api, changes) == {"accepted": len(changes)}
    [stored] = get_json(api.get("/items?item_id=tent"))["items"]
    assert (stored["title"], stored["categories"]) == ("New", ["camping"])


def test_page_of_large_items_is_truncated_with_next_cursor(api):
    attributes = {"notes": ["x" * 4_096] * 1_000}
    item_ids = [f"item-{index}" for index in range(10)]
    for half in (item_ids[:5], item_ids[5:]):
        items = [{"item_id": item_id, "attributes": attributes} for item_id in half]
        put_items(api, items)
    first = get_json(api.get("/items"))
    second = get_json(api.get("/items", params={"cursor": first["next_cursor"]}))
    assert (len(first["items"]), second["next_cursor"]) == (9, None)
    assert [item["item_id"] for item in first["items"] + second["items"]] == item_ids
    assert second["items"][0]["attributes"] == attributes


@pytest.mark.parametrize("body", [b"[{},]", b"[,]", b"[{}{}]", b"[{}],[{}]", b"{}", b"[", b'["]'])
def test_malformed_batch_returns_422(shop, body):
    assert shop.post(BATCH_PATH, content=body, headers=JSON_HEADERS).status_code == 422


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (f"POST {BATCH_PATH}", [{"candidates": NULLS}] * 3),
        ("POST /recommendations", {"history": NULLS[:10_000]}),
        ("POST /similar", {"item_ids": ["tent"], "exclude": NULLS}),
        ("POST /recommendations/why-not", {"item_id": "tent", "categories": NULLS[:1_000]}),
        ("POST /recommendations/exports", {"candidates": NULLS}),
        ("POST /evaluate", {"protocol": {"test_users": NULLS}}),
        ("POST /interactions", NULLS[:10_000]),
        ("PUT /items", [{"item_id": "tent", "categories": NULLS[:1_000]}] * 50),
    ],
)
def test_validation_stops_at_the_first_invalid_entry(shop, route, body):
    response = shop.request(*route.split(), json=body)
    assert response.status_code == 422
    assert len(response.json()["detail"]) == 1


@pytest.mark.parametrize(
    "route", ["POST /similar", f"POST {BATCH_PATH}", "PUT /items", "PUT /models/x"]
)
def test_too_many_values_or_keys_are_rejected(shop, route):
    for limit, element in [
        (MAX_JSON_VALUES, "[" + "0," * MAX_JSON_VALUES + "0]"),
        (MAX_OBJECT_KEYS, json.dumps(dict.fromkeys(range(MAX_OBJECT_KEYS + 1), 0))),
    ]:
        response = shop.request(*route.split(), content=f"[{element}]", headers=JSON_HEADERS)
        assert response.status_code == 422
        assert f"more than {limit:,}" in response.json()["detail"]
