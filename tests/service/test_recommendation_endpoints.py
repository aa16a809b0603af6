"""Similar items, paging, batches and exports."""

import json

import pytest

from tests.service.shop import (
    BOOKS,
    CAMPING,
    KNN,
    create_events,
    get_item_ids,
    get_json,
    get_recommendations,
    post_events,
    put_items,
    seed_dataset,
)


def test_similar_to_item_and_to_cart(shop):
    assert get_item_ids(get_json(shop.get("/similar?item_id=tent")), "model") == CAMPING[1:]
    cart = {"item_ids": ["tent", "stove"]}
    assert get_item_ids(get_json(shop.post("/similar", json=cart)), "model") == ["mat", "lamp"]
    response = get_json(shop.post("/similar", json={**cart, "user_id": "reader-2", "n": 3}))
    assert get_item_ids(response) == ["mat", "lamp", "book-2"]
    assert get_item_ids(get_json(shop.get("/similar?item_id=yeti&n=1")), "popular") == ["book-0"]
    assert shop.get("/similar").status_code == 422


def test_pagination_has_no_gaps_or_duplicates_across_rebuild(api, wait_for_job):
    seed_dataset(api, wait_for_job)
    page = get_json(api.get("/recommendations?user_id=camper-1&n=4"))
    served_ids = get_item_ids(page)
    wait_for_job(api.put("/models/default", json={"algorithm": "popular"}))
    while cursor := page["next_cursor"]:
        page = get_json(api.get(f"/recommendations?user_id=camper-1&n=4&cursor={cursor}"))
        served_ids += get_item_ids(page)
    assert sorted(served_ids) == sorted(CAMPING[1:] + BOOKS)


@pytest.mark.parametrize(("id_length", "expected_count"), [(36, 1_000), (256, 200)])
def test_pagination_ends_at_item_or_cursor_length_limit(api, id_length, expected_count):
    post_events(api, create_events("u", [f"{number:0{id_length}}" for number in range(1_200)]))
    page = get_json(api.get("/recommendations?n=100"))
    served_ids = get_item_ids(page)
    while cursor := page["next_cursor"]:
        page = get_json(api.get(f"/recommendations?n=100&cursor={cursor}"))
        served_ids += get_item_ids(page)
    assert len(served_ids) == len(set(served_ids)) == expected_count


def test_batch_matches_single_requests_in_order(shop):
    batch = [{"user_id": f"reader-{n % 9}", "n": n % 5 + 1} for n in range(100)]
    batch += [{"history": [{"item_id": "tent"}]}, {}]
    responses = get_json(shop.post("/recommendations/batch", json=batch))
    for row in (0, 1, 63, 64, 99, 100, 101):
        assert responses[row]["items"] == get_recommendations(shop, **batch[row])["items"]
    assert len({response["recommendation_id"] for response in responses}) == len(batch)


def test_empty_batch_returns_empty_array(shop):
    assert get_json(shop.post("/recommendations/batch", json=[])) == []


def test_invalid_batch_is_rejected(shop):
    assert "request 1: at" in shop.post("/recommendations/batch", json=[{}, {"at": "x"}]).text
    assert shop.post("/recommendations/batch", json=[{}] * 1_001).status_code == 422
    assert shop.post("/recommendations/batch", json=[{"model": "missing"}]).status_code == 404


def test_export_contains_every_user_except_erased_ones(api, wait_for_job):
    seed_dataset(api, wait_for_job, KNN)
    put_items(api, [{"item_id": "stove", "available_until": "2100-01-01"}])
    options = {"at": "2100-06-01T08:00", "n": 2, "where": None}
    job = wait_for_job(api.post("/recommendations/exports", json=options))

    def download_export():
        lines = api.get(job["result"]["url"]).raise_for_status().text.splitlines()
        return {response["user_id"]: response for response in map(json.loads, lines)}

    exported = download_export()
    assert job["result"]["users"] == len(exported) == len(CAMPING) + len(BOOKS)
    assert get_item_ids(exported["camper-1"]) == ["mat", "lamp"]
    actual = exported["reader-3"]["items"]
    assert actual == get_recommendations(api, user_id="reader-3", **options)["items"]
    wait_for_job(api.delete("/users?user_id=camper-1"))
    actual = download_export()
    assert actual == {user: response for user, response in exported.items() if user != "camper-1"}


def test_invalid_export_request_is_rejected(shop):
    assert shop.post("/recommendations/exports", json={"model": "missing"}).status_code == 404
    assert shop.post("/recommendations/exports", json={"at": "soon"}).status_code == 422
    build_job = get_json(shop.get("/jobs"))["jobs"][0]
    assert shop.get(f"/recommendations/exports/{build_job['id']}").status_code == 404
