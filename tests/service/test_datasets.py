"""Dataset settings, statistics and deletion."""

import pytest

from ctxrec_service.datasets.stats import MAX_INLINE_STATS_EVENTS
from tests.support.polling import wait_until
from tests.support.processes import run_sql

EVENTS = [{"user_id": n % 2, "item_id": n % 3, "timestamp": n} for n in range(4)]


def test_put_updates_only_provided_settings(api):
    path = f"/datasets/{api.dataset}"
    api.put(path, json={"timezone": "Asia/Tokyo"})
    api.put(path, json={"event_weights": {"purchase": 4}})
    dataset = api.put(path).json()
    assert dataset["timezone"] == "Asia/Tokyo"
    assert dataset["event_weights"] == {"purchase": 4}
    assert dataset["negative_event_types"] == ["dislike", "return"]
    assert dataset["rebuild_after_seconds"] is None
    assert dataset["revision"] == 2


@pytest.mark.parametrize(
    "body",
    [
        {"timezone": "Mars/Olympus"},
        {"event_weights": {"view": -1}},
        {"rebuild_after_seconds": -1},
        {"retention_days": 0},
        {"colour": "red"},
    ],
)
def test_invalid_setting_returns_422_with_field(api, body):
    response = api.put("/datasets/not-created", json=body)
    assert response.status_code == 422
    assert next(iter(body)) in response.json()["detail"][0]["loc"]
    assert api.get("/datasets/not-created").status_code == 404


def test_invalid_name_returns_422(api):
    for name in ("a b", "x" * 65, "a%0A", "a%00"):
        assert api.put(f"/datasets/{name}", json={}).status_code == 422


def test_small_dataset_stats_are_current(api):
    path = f"/datasets/{api.dataset}"
    assert api.get(path).json()["stats"]["users"] == 0
    api.post("/interactions", json=EVENTS)
    stats = api.get(path).json()["stats"]
    assert (stats["events"], stats["users"], stats["items"], stats["current"]) == (4, 2, 3, True)
    assert stats["density"] == pytest.approx(4 / 6)
    assert api.get(path).json()["stats"] == stats


def test_large_dataset_stats_are_computed_by_a_job(api, server_database_url):
    path = f"/datasets/{api.dataset}"
    api.post("/interactions", json=EVENTS)
    # Overriding the recorded event count makes the dataset large without storing many events.
    set_event_count = """UPDATE dataset_changes SET event_count = $2
        WHERE dataset_id = (SELECT id FROM datasets WHERE name = $1)"""
    run_sql(server_database_url, set_event_count, api.dataset, MAX_INLINE_STATS_EVENTS + 1)
    computed_stats = wait_until(
        lambda: (latest := api.get(path).json()["stats"])["current"] and latest
    )
    api.post("/interactions", json={"user_id": "new", "item_id": "new"})
    stats = api.get(path).json()["stats"]
    assert (stats["events"], stats["users"]) == (MAX_INLINE_STATS_EVENTS + 2, 2)
    assert (stats["current"], stats["computed_at"]) == (False, computed_stats["computed_at"])
    api.delete(path)


def test_recreated_dataset_is_empty(api, new_api):
    path, other = f"/datasets/{api.dataset}", new_api()
    for client in (api, other):
        assert client.post("/interactions", json=EVENTS).json()["accepted"] == 4
    assert api.delete(path).status_code == 204
    assert api.delete(path).status_code == api.get("/interactions").status_code == 404
    assert api.put(path, json={"rebuild_after_seconds": None}).json()["stats"]["events"] == 0
    assert api.post("/interactions", json=EVENTS).json()["accepted"] == 4
    assert len(other.get("/interactions").json()["events"]) == 4


def test_deleting_default_dataset_empties_it(api):
    api.post("/interactions?dataset=default", json=EVENTS)
    assert api.get("/datasets/default").json()["stats"]["events"] >= len(EVENTS)
    assert api.delete("/datasets/default").status_code == 204
    assert api.get("/datasets/default").json()["stats"]["events"] == 0


def test_dataset_list_is_paginated(api):
    first = api.get("/datasets?limit=1").json()
    second = api.get("/datasets", params={"limit": 1, "cursor": first["next_cursor"]}).json()
    assert first["datasets"][0]["name"] < second["datasets"][0]["name"]
