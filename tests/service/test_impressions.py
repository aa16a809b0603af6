"""`impression` events, `max_impressions` and `exploration`, over HTTP."""

import json
import time

import pytest

from ctxrec.limits import MAX_USER_IMPRESSIONS
from tests.service.shop import (
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
    put_items,
    seed_dataset,
)
from tests.support.polling import wait_until
from tests.support.processes import run_sql

DAY = 86_400
RULE = {"max_impressions": {"count": 2, "days": 7}}


def create_impressions(user_id, item_id, *ages_in_days):
    now = int(time.time()) - 60
    fields = {"user_id": user_id, "item_id": item_id, "event_type": "impression"}
    return [fields | {"timestamp": now - age * DAY} for age in ages_in_days]


def export_impressions(api):
    rows = map(json.loads, api.get("/exports").text.splitlines())
    return [row for row in rows if row["event_type"] == "impression"]


def test_ignored_items_are_excluded_and_impressions_are_not_events(api, wait_for_job):
    seed_dataset(api, wait_for_job)
    before = get_recommended_ids(api, user_id="camper-1")
    assert before[:3] == ["stove", "mat", "lamp"]
    stats = get_json(api.get(f"/datasets/{api.dataset}"))["stats"]
    post_events(api, create_impressions("camper-1", "stove", 1, 2))
    post_events(api, create_impressions("camper-1", "mat", 1, 8))
    post_events(api, create_impressions("camper-2", "lamp", 1, 2))
    assert get_json(api.get(f"/datasets/{api.dataset}"))["stats"] == stats
    assert get_recommended_ids(api, user_id="camper-1") == before

    get_json(api.put("/scenarios/home", json=RULE))
    for fields in (RULE, {"scenario": "home"}):
        request = {"user_id": "camper-1", **fields}
        assert get_recommended_ids(api, **request)[:2] == ["mat", "lamp"]
        [batched] = get_json(api.post("/recommendations/batch", json=[request]))
        assert get_item_ids(batched)[:2] == ["mat", "lamp"]
        why_not = api.post("/recommendations/why-not", json=request | {"item_id": "stove"})
        assert get_json(why_not)["reason"] == "ignored"
    earlier = get_recommendations(api, user_id="camper-1", at=time.time() - 1.5 * DAY, **RULE)
    assert get_item_ids(earlier)[:2] == ["stove", "mat"]
    post_events(api, [{"user_id": "camper-1", "item_id": "stove", "event_type": "click"}])
    after_click = get_recommendations(api, user_id="camper-1", exclude_event_types=[], **RULE)
    assert "stove" in get_item_ids(after_click)


def test_mixed_batch_is_atomic_and_counts_duplicates(api):
    view = {"user_id": "u", "item_id": "a", "event_id": "e1"}
    impression = {"user_id": "u", "item_id": "a", "event_type": "Impression", "event_id": "e2"}
    batch = [*create_impressions("u", "a", 1, 1), view, impression]
    assert get_json(api.post("/interactions", json=batch)) == {"accepted": 3, "duplicates": 1}
    assert get_json(api.post("/interactions", json=batch)) == {"accepted": 0, "duplicates": 4}
    conflict = api.post(
        "/interactions", json=[*create_impressions("u", "b", 1), view | {"item_id": "b"}]
    )
    assert conflict.status_code == 409 and "Row 1" in conflict.text
    assert [row["item_id"] for row in export_impressions(api)] == ["a", "a"]
    assert get_json(api.delete("/interactions", params={"event_id": "e2"})) == {"deleted": 1}


@pytest.mark.parametrize("file_format", ["jsonl", "csv", "parquet"])
def test_export_imports_back(api, new_api, wait_for_job, file_format):
    impressions = [row | {"recommendation_id": "r1"} for row in create_impressions("u", "a", 1, 2)]
    post_events(api, [*impressions, {"user_id": "u", "item_id": "b"}])
    target, file = new_api(), api.get("/exports", params={"format": file_format}).content
    jobs = [wait_for_job(target.post("/imports", content=file)) for _ in range(2)]
    assert [job["result"]["accepted"] for job in jobs] == [3, 0]
    assert target.get("/exports").text == api.get("/exports").text
    assert len(export_impressions(target)) == 2
    assert len(get_json(target.get("/interactions"))["events"]) == 1
    undone = target.delete("/interactions", params={"import_id": jobs[0]["id"]})
    assert get_json(undone) == {"deleted": 3}


def test_merge_moves_impressions_and_erasure_deletes_them(api):
    post_events(api, create_impressions("visitor", "a", 1) + create_impressions("other", "a", 1))
    get_json(api.post("/users/merge", json={"source": "visitor", "target": "account"}))
    post_events(api, create_impressions("visitor", "a", 2))
    assert [row["user_id"] for row in export_impressions(api)] == ["account", "account", "other"]
    erasure = get_json(api.delete("/users", params={"user_id": "account"}))
    assert (erasure["found"], erasure["deleted"]) == (True, 2)
    assert [row["user_id"] for row in export_impressions(api)] == ["other"]


def test_storage_is_bounded_by_age_and_by_user(api, new_api, server_database_url):
    deleted = new_api()
    post_events(deleted, create_impressions("orphan", "a", 1))
    deleted.delete(f"/datasets/{deleted.dataset}").raise_for_status()
    post_events(api, create_impressions("bot", "a", *(n / 1_000 for n in range(3_000))))
    post_events(api, create_impressions("u", "a", 29, 31))
    wait_until(lambda: len(export_impressions(api)) == MAX_USER_IMPRESSIONS + 1)
    assert not run_sql(server_database_url, "SELECT FROM impressions WHERE user_id = 'orphan'")


def test_weighted_impression_type_is_an_ordinary_event(new_api):
    api = new_api(event_weights={"impression": 0})
    post_events(api, create_impressions("u", "a", 1))
    assert len(get_json(api.get("/interactions"))["events"]) == 1


def test_exploration_prefers_items_without_unclicked_impressions(api, wait_for_job):
    put_items(api, [{"item_id": "ignored"}, {"item_id": "untried"}])
    post_events(
        api, [row for n in range(2_000) for row in create_impressions(f"u{n}", "ignored", 1)]
    )
    seed_dataset(api, wait_for_job)
    requests = [{"user_id": f"v{n}", "n": 4, "exploration": 0.25} for n in range(200)]
    responses = get_json(api.post("/recommendations/batch", json=requests))
    explored = [item for response in responses for item in get_item_ids(response, "exploration")]
    assert len(explored) == 200 and explored.count("untried") > 4 * explored.count("ignored")
