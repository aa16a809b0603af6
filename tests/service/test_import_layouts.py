"""Imports of vendors' layouts, and the reuse of a layout's options."""

import json

import pytest

from tests.service.shop import list_events
from tests.support import exports
from tests.support.exports import generate_orders, to_json_lines

ORDERS = generate_orders(8)
LINE_COUNT = sum(len(order.skus) for order in ORDERS)


@pytest.fixture
def import_file(api, wait_for_job):
    def run_import(file, status="succeeded", **options):
        job = wait_for_job(api.post("/imports", content=file, params=options), status)
        return job["result"] or job["error"]

    return run_import


def test_import_merges_visitors_with_their_stored_events(api, import_file):
    api.post("/interactions", json={"user_id": "v1", "item_id": "posted"}).raise_for_status()
    api.post("/users/merge", json={"source": "v2", "target": "cy"}).raise_for_status()
    rows = [",v1,a", "ann,v1,b", ",v2,c", "bob,v2,d", ",v3,e"]
    file = "user_id,anonymous_id,item_id,time\n" + "".join(f"{row},2024-03-15\n" for row in rows)
    assert import_file(file)["accepted"] == import_file(file)["duplicates"] == 5
    api.post("/interactions", json={"user_id": "v1", "item_id": "later"}).raise_for_status()
    expected = {"posted": "ann", "a": "ann", "b": "ann", "later": "ann"}
    expected |= {"c": "cy", "d": "bob", "e": "v3"}
    assert dict(list_events(api, "item_id", "user_id")) == expected
    assert api.get(f"/datasets/{api.dataset}").json()["stats"]["events"] == 7


def test_events_of_one_line_without_times_are_stored_once_each(import_file):
    file = json.dumps([{"user_id": user_id, "items": ["a", "b"]} for user_id in ("ann", "bob")])
    assert import_file(file)["accepted"] == import_file(file)["duplicates"] == 4


def test_order_lines_stored_as_views_become_purchases(api, import_file):
    file = exports.write_shopify_csv(ORDERS)
    import_file(file, event_type="view")
    assert import_file(file, reuse_options=False)["duplicates"] == LINE_COUNT
    assert list_events(api, "event_type") == [("purchase",)] * LINE_COUNT


def test_messages_stored_without_their_ids_are_duplicates(import_file):
    file = to_json_lines(exports.create_segment_messages(ORDERS))
    import_file(file, event_id_column="")
    assert import_file(file, reuse_options=False)["duplicates"] == LINE_COUNT


def test_next_file_of_a_layout_is_read_like_the_last(api, import_file, wait_for_job):
    header = "kunde,artikel,wann,kanal\n"
    first_file = header + "".join(f"u{n},a,15/03/2024,app\n" for n in range(5))
    options = {"user_column": "kunde", "item_column": "artikel", "event_type": "purchase"}
    import_file(first_file, **options)
    result = import_file(header + "u8,b,01/04/2024,app\nu9,b,02/04/2024,fax\n")
    assert any("`user_column` 'kunde'" in note for note in result["notes"])
    assert list_events(api, "timestamp", "event_type", "context")[5:] == [
        ("2024-04-01T00:00:00Z", "purchase", {"kanal": "app"}),
        ("2024-04-02T00:00:00Z", "purchase", {}),
    ]
    wait_for_job(api.delete("/interactions/context", params={"key": "kanal"}))
    result = import_file(header + "u8,c,04/20/2024,app\n")
    assert (result["date_order"], result["context"]) == ("mdy", [])
    api.delete("/interactions", params={"import_id": result["import_id"]}).raise_for_status()
    assert "`user_column`" in import_file(first_file, "failed")


def test_event_type_is_not_reused_for_a_generic_header(api, import_file):
    import_file("user_id,item_id\nann,a\n", event_type="purchase", timezone="Asia/Tokyo")
    import_file("user_id,item_id\nann,b\n")
    assert import_file("user_id,item_id\nann,b\n", reuse_options=False)["duplicates"] == 1
    assert list_events(api, "event_type") == [("purchase",), ("view",)]
