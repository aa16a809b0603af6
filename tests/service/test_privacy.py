"""Merging users, erasure, event deletion and retention."""

import time

from tests.support.polling import wait_until
from tests.support.processes import find_tables_containing


def post_events(api, *rows):
    """Posts (user_id, item_id, timestamp) tuples."""
    body = [dict(zip(("user_id", "item_id", "timestamp"), row, strict=True)) for row in rows]
    return api.post("/interactions", json=body).raise_for_status().json()


def list_user_item_pairs(api, **params):
    events = api.get("/interactions", params=params).json()["events"]
    if not params:
        assert api.get(f"/datasets/{api.dataset}").json()["stats"]["events"] == len(events)
    return [(event["user_id"], event["item_id"]) for event in events]


def merge_users(api, source, target):
    return api.post("/users/merge", json={"source": source, "target": target})


def test_alias_resolves_to_target_after_merge(api):
    post_events(api, ("visitor", "tent", 1), ("visitor", "mat", 2), ("ann", "mat", 2))
    assert merge_users(api, "visitor", "ann").json() == {"user_id": "ann", "moved": 1}
    assert post_events(api, ("visitor", "tent", 1), ("visitor", "stove", 3))["duplicates"] == 1
    merge_users(api, "ann", "anna")
    expected = [("anna", "tent"), ("anna", "mat"), ("anna", "stove")]
    assert list_user_item_pairs(api) == list_user_item_pairs(api, user_id="visitor") == expected


def test_retry_after_merge_is_a_duplicate(api):
    event = {"user_id": "visitor", "item_id": "tent", "event_id": "e"}
    api.post("/interactions", json=event)
    merge_users(api, "visitor", "ann")
    assert api.post("/interactions", json=event).json() == {"accepted": 0, "duplicates": 1}


def test_merge_creates_no_cycle_and_rejects_second_target(api):
    post_events(api, ("visitor", "tent", 1))
    merge_users(api, "visitor", "ann")
    for source, target in [("visitor", "ann"), ("ann", "visitor"), ("ann", "ann")]:
        assert merge_users(api, source, target).json() == {"user_id": "ann", "moved": 0}
    assert merge_users(api, "visitor", "bob").status_code == 409
    assert list_user_item_pairs(api) == [("ann", "tent")]


def test_erasure_removes_user_from_every_table(api, wait_for_job, server_database_url):
    user, alias, item = "erasable/person", "erasable-cookie", "erasable-item"
    rows = [f"{user},tent,1", f"{user},{item},2", f"{alias},mat,never", "bob,mat,never"]
    other_rows = [f"u{n % 5},{['tent', 'mat'][n % 2]},{n}" for n in range(10)]
    file = "\n".join(["user_id,item_id,timestamp", *rows, *other_rows])
    imported = wait_for_job(api.post("/imports", content=file))
    merge_users(api, alias, user)
    for _ in range(2):
        wait_for_job(api.put("/models/neighbours", json={"algorithm": "user_knn"}))
    assert len(list_user_item_pairs(api)) == 12
    assert len(find_tables_containing(server_database_url, "erasable")) >= 5

    response = api.delete("/users", params={"user_id": alias})
    assert list_user_item_pairs(api, user_id=user) == []
    assert wait_for_job(response)["result"] == {"deleted": 2}
    assert find_tables_containing(server_database_url, "erasable") == []
    assert len(list_user_item_pairs(api)) == 10
    assert "bob" in api.get(f"/imports/{imported['id']}/rejected").text


def test_delete_events_by_id_or_timestamp(api):
    post_events(api, ("a", "old", "2024-01-01"), ("a", "edge", "2024-02-01"))
    api.post("/interactions", json={"user_id": "a", "item_id": "named", "event_id": "e/1"})
    assert api.delete("/interactions").status_code == 422
    response = api.delete("/interactions?before=soon")
    assert response.status_code == 422
    assert "before: " in response.text
    assert api.delete("/interactions?before=2024-02-01").json() == {"deleted": 1}
    assert api.delete("/interactions", params={"event_id": "e/1"}).json() == {"deleted": 1}
    assert list_user_item_pairs(api) == [("a", "edge")]


def test_retention_deletes_expired_events(api):
    post_events(
        api, ("a", "old", time.time() - 31 * 86_400), ("a", "new", time.time() - 29 * 86_400)
    )
    api.put(f"/datasets/{api.dataset}", json={"retention_days": 30})
    wait_until(lambda: len(list_user_item_pairs(api, user_id="a")) == 1)
    assert list_user_item_pairs(api) == [("a", "new")]
