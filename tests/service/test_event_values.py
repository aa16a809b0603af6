"""An event's `value`: stored, exported and merged, and never part of the event's identity."""

import pytest

from ctxrec.client import Client

EVENT = {"user_id": "ann", "item_id": "a", "timestamp": "2024-03-15", "event_type": "review"}


def list_values(api):
    return [event.get("value") for event in api.get("/interactions").json()["events"]]


def test_duplicate_keeps_stored_value(api, server):
    with Client(server.url, dataset=api.dataset) as client:
        receipts = [client.add_event(**EVENT, value=v) for v in (9.99, 5, None)]
        assert [receipt["accepted"] for receipt in receipts] == [1, 0, 0]
        receipts = [api.post("/interactions", json=EVENT | {"value": v}).json() for v in (-2, 3)]
        assert [receipt["accepted"] for receipt in receipts] == [1, 0]
        client.merge_users("ann", "bob")
    assert list_values(api) == [9.99, -2]
    for invalid in ("9.99", True, 1e13):
        assert api.post("/interactions", json=EVENT | {"value": invalid}).status_code == 422


def test_overlapping_import_adds_missing_values_and_no_events(api, wait_for_job):
    def import_lines(header, *cells):
        rows = (f"ann,i{index},2024-03-15,7,{cell}\n" for index, cell in enumerate(cells))
        text = f"user,item,time,order_id,{header}\n{''.join(rows)}"
        result = wait_for_job(api.post("/imports", content=text))["result"]
        return result["accepted"], result["duplicates"]

    assert import_lines("note", "", "") == (2, 0)
    assert import_lines("qty,price", "2,5", "1,", "1,3") == (1, 2)
    assert list_values(api) == [10, None, 3]
    assert import_lines("revenue", "1", "2", "4") == (0, 3)
    assert list_values(api) == [10, 2, 3]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_export_imports_back_with_values(api, new_api, wait_for_job, format):
    values = {"a": -1.234, "b": -1.234, "c": None}
    events = [EVENT | {"item_id": item, "value": v, "order_id": 1} for item, v in values.items()]
    api.post("/interactions", json=events).raise_for_status()
    copy = new_api()
    wait_for_job(copy.post("/imports", content=api.get(f"/exports?format={format}").content))
    assert copy.get("/interactions").json() == api.get("/interactions").json()
    assert list_values(copy) == list(values.values())


@pytest.mark.parametrize("value", [True, "margin"])
def test_build_ranks_by_value_or_fails_without_one(api, wait_for_job, value):
    def build(status):
        config = {"algorithm": "auto", "objective": {"value": value}}
        return wait_for_job(api.put("/models/default", json=config), status)

    api.post("/interactions", json=EVENT).raise_for_status()
    assert "objective.value" in build("failed")["error"]
    values = {"a": 2, "b": 90, "c": 9}
    events = [
        EVENT | {"user_id": user, "item_id": item, "value": values[item]}
        for user in range(6)
        for item in values
    ]
    api.post("/interactions", json=events).raise_for_status()
    api.put("/items", json=[{"item_id": i, "attributes": {"margin": v}} for i, v in values.items()])
    build("succeeded")
    assert [item["item_id"] for item in api.get("/recommendations").json()["items"]] == list("bca")
