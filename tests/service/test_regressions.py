"""Regression tests for bugs that users have reported in other recommender systems."""

import pytest

from tests.service.shop import (
    BOOKS,
    CAMPING,
    KNN,
    START,
    create_events,
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
    put_items,
    seed_dataset,
)


def test_unavailable_item_is_excluded_from_popular_fill(shop):
    item_ids = get_item_ids(get_recommendations(shop, user_id="unknown-user", n=1), "popular")
    assert item_ids == ["book-0"]
    put_items(shop, [{"item_id": "book-0", "available": False}])
    for user_id in ("unknown-user", "camper-1"):
        response = get_recommendations(shop, user_id=user_id, n=100)
        assert "book-1" in get_item_ids(response, "popular")
        assert "book-0" not in get_item_ids(response)


def test_seen_item_is_excluded_from_next_response(shop):
    seen = []
    while item_ids := get_recommended_ids(shop, user_id="active-user", n=1):
        assert item_ids[0] not in seen
        seen += item_ids
        post_events(shop, {"user_id": "active-user", "item_id": item_ids[0]})
    assert len(seen) > 10


def test_popular_fill_reports_fill_reason(shop):
    response = get_recommendations(shop, user_id="unknown-user")
    assert get_item_ids(response, "popular") == get_item_ids(response) != []
    assert response["fill_reason"] == "no_history"
    assert get_recommendations(shop, user_id="camper-1")["fill_reason"] == "too_few_scores"
    assert get_recommendations(shop, user_id="camper-1", n=1)["fill_reason"] is None


def test_repeat_purchase_adds_to_item_weight(shop):
    def get_score_ratio():
        scores = {
            item["item_id"]: item["score"]
            for item in get_recommendations(shop, user_id="repeat-buyer")["items"]
        }
        return scores["stove"] / scores["book-2"]

    post_events(shop, create_events("repeat-buyer", ["tent", "book-1"], event_type="purchase"))
    ratio_after_one_purchase = get_score_ratio()
    post_events(
        shop, create_events("repeat-buyer", ["tent"], START + 86_400, event_type="purchase")
    )
    assert len(get_json(shop.get("/interactions?user_id=repeat-buyer"))["events"]) == 3
    assert get_score_ratio() == pytest.approx(2 * ratio_after_one_purchase)


def test_ids_with_url_special_characters_work_in_requests(api, wait_for_job):
    user, first, second = "a/b ü+&=?", "x/../y", "007/#%2F"
    post_events(api, create_events(user, [first]) + create_events("other", [first, second]))
    put_items(api, [{"item_id": second, "title": "Found"}])
    wait_for_job(api.put("/models/default", json=KNN))
    for route, params in [
        ("/recommendations", {"user_id": user}),
        ("/similar", {"item_id": first}),
    ]:
        [item] = get_json(api.get(route, params=params))["items"]
        assert (item["item_id"], item["title"], item["source"]) == (second, "Found", "model")
    assert get_json(api.delete("/items", params={"item_id": second})) == {"deleted": 1}
    wait_for_job(api.delete("/users", params={"user_id": user}))
    assert first in get_item_ids(get_json(api.get("/recommendations", params={"user_id": user})))


@pytest.mark.parametrize("algorithm", ["item_knn", "auto"])
def test_build_succeeds_with_very_long_user_history(api, wait_for_job, algorithm):
    for part in range(2):
        items = [f"page-{part}-{number}" for number in range(10_000)]
        post_events(api, create_events("crawler", items, START + part * 1e6))
    seed_dataset(api, wait_for_job, {"algorithm": algorithm})
    assert "stove" in get_recommended_ids(api, user_id="camper-1")
    item_ids = get_recommended_ids(api, user_id="crawler", n=100)
    assert sorted(item_ids) == sorted(CAMPING + BOOKS)
