"""Duplicate detection among imported and posted events."""

import hashlib
import json
import random

import pytest

import ctxrec
from tests.support.processes import run_sql

TIME = "2024-03-15T10:00:00Z"
HEADER = "user_id,item_id,timestamp,order_ref,device\n"


@pytest.fixture
def import_file(api, wait_for_job):
    def run_import(content, client=api, **options):
        options["reuse_options"] = False  # these tests read one file with different options
        result = wait_for_job(client.post("/imports", content=content, params=options))["result"]
        return result["accepted"], result["duplicates"], result["rejected"]

    return run_import


def post_events(api, *events):
    defaults = {"user_id": "u", "item_id": "i", "timestamp": TIME}
    receipt = api.post("/interactions", json=[defaults | event for event in events])
    return receipt.raise_for_status().json()["accepted"]


def list_values(api, field):
    return [event.get(field) for event in api.get("/interactions").json()["events"]]


def build_orders(*order_ids):
    return HEADER + "".join(f"u,i,{TIME},{order_id},mobile\n" for order_id in order_ids)


def test_context_columns_do_not_affect_identity(api, import_file):
    assert import_file(build_orders("A"), context="device") == (1, 0, 0)
    assert import_file(build_orders("A"), context="") == (0, 1, 0)
    assert import_file(f"user_id,item_id,timestamp\nu,i,{TIME}\n") == (0, 1, 0)
    assert post_events(api, {"context": {"device": "mobile"}}, {}, {"event_type": "VIEW"}) == 0
    without_times = "user_id,item_id,device\nu,j,mobile\n"
    assert import_file(without_times, context="device") == (1, 0, 0)
    assert import_file(without_times, context="") == (0, 1, 0)


def test_different_order_ids_are_distinct_events(api, import_file):
    assert import_file(build_orders("A", "B", "A")) == (2, 1, 0)
    assert import_file(build_orders("B", "C")) == (1, 1, 0)
    assert post_events(api, {"order_id": "C"}, {"order_id": "D"}) == 1
    assert list_values(api, "order_id") == ["A", "B", "C", "D"]


def test_event_without_order_id_matches_one_order(api, import_file):
    post_events(api, {"context": {"billing_street": "1 Elm St"}})
    assert import_file(build_orders("A", "B")) == (1, 1, 0)
    assert import_file(build_orders("C", "B", "A")) == (1, 2, 0)
    assert list_values(api, "order_id") == ["A", "B", "C"]


def test_order_id_stored_as_context_matches_only_that_order(api, import_file):
    post_events(api, {"context": {"order_ref": "A"}}, {"context": {"order_ref": "B"}})
    assert import_file(build_orders("C", "B")) == (1, 1, 0)
    assert import_file(build_orders("A", "B", "C")) == (0, 3, 0)


def test_refunded_order_line_updates_stored_type_permanently(api, import_file):
    template = "user_id,item_id,timestamp,order_id,financial_status\nu,i,{0},A,{1}\nu,j,{0},B,paid"
    post_events(api, {"context": {"financial_status": "paid"}})
    assert import_file(template.format(TIME, "refunded")) == (1, 1, 0)
    assert list_values(api, "event_type") == ["refund", "view"]
    assert import_file(template.format(TIME, "paid")) == (0, 2, 0)
    assert import_file(template.format(TIME, "refunded")) == (0, 2, 0)
    assert list_values(api, "event_type") == ["refund", "view"]


def test_return_with_its_own_row_is_a_distinct_event(api, import_file):
    purchase = f"user_id,item_id,timestamp,order_id,quantity\nu,i,{TIME},A,1\n"
    assert import_file(purchase) == (1, 0, 0)
    assert import_file(purchase + f"u,i,{TIME},A,-1\n") == (1, 1, 0)
    assert list_values(api, "event_type") == ["view", "return"]
    post_events(api, {"item_id": "j", "event_type": "purchase"})
    assert import_file(f"user_id,item_id,timestamp,event_type\nu,j,{TIME},return\n") == (1, 0, 0)


def test_generated_ids_match_digest_that_includes_context_option(
    api, import_file, server_database_url
):
    content = "user_id,item_id,device\nu,i,mobile\n"
    options = json.dumps({"context": ["device"]})
    digest = hashlib.sha256((options + content).encode()).hexdigest()[:16]
    post_events(api, {"event_id": f"{digest}-2"})
    assert import_file(content, context="device") == (0, 1, 0)
    assert run_sql(server_database_url, "SELECT 1 FROM events WHERE event_id = $1", f"{digest}-2")


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_order_ids_and_contexts_round_trip_through_export(api, new_api, import_file, format):
    import_file(build_orders("007", "=B", "12.0"), context="device")
    post_events(api, *({"item_id": "j", "context": {"size": size}} for size in "ML"))
    content = api.get("/exports", params={"format": format}).content
    target_api = new_api()
    assert import_file(content, target_api) == (5, 0, 0)
    assert target_api.get("/interactions").json() == api.get("/interactions").json()
    assert import_file(content) == (0, 5, 0)


def test_overlapping_imports_and_read_keep_the_distinct_rows(api, import_file, tmp_path):
    rng = random.Random(0)
    rows = [
        (
            f"u{rng.randrange(4)}",
            rng.choice("ab"),
            f"2024-03-1{rng.randrange(3)}",
            rng.choice("XYZ"),
        )
        for _ in range(90)
    ]
    lines = [",".join([*row, rng.choice(["mobile", "tv"])]) + "\n" for row in rows]
    import_file(HEADER + "".join(lines[:40]), context="device")
    import_file(HEADER + "".join(lines[20:]), context="")
    assert len(list_values(api, "order_id")) == len(set(rows))
    path = tmp_path / "orders.csv"
    path.write_text(HEADER + "".join(lines))
    assert len(ctxrec.read(path, context=["device"])) == len(set(rows))


@pytest.mark.parametrize(
    ("timestamp", "expected"),
    [
        ("20240315", 1_710_460_800),
        (20240315, 1_710_460_800),
        ("20240315100000", 1_710_496_800),
        (1_710_496_800_250_000, 1_710_496_800.25),
        ("1710496800250000000", 1_710_496_800.25),
    ],
)
def test_post_import_and_library_convert_values_equally(
    api, import_file, tmp_path, timestamp, expected
):
    context = {"size": 2.0, "ratio": 1e-07, "new": True}
    expected_context = {"size": "2", "ratio": "1e-07", "new": "true"}
    event = {"user_id": "u", "item_id": "i", "timestamp": timestamp, "context": context}
    post_events(api, event | {"user_id": "posted"})
    path = tmp_path / "events.jsonl"
    path.write_text(json.dumps(event))
    import_file(path.read_text(), context="context")
    assert list_values(api, "context") == [expected_context, expected_context]
    assert len(set(list_values(api, "timestamp"))) == 1
    columns = {key: [value] for key, value in context.items()}
    from_arrays = ctxrec.Interactions.from_arrays(["u"], ["i"], [timestamp], context=columns)
    for interactions in (ctxrec.read(path, context=["context"]), from_arrays):
        assert interactions.time.tolist() == [expected]
        actual = {key: values.labels[0] for key, values in interactions.context.items()}
        assert actual == expected_context


def build_metarank_file(*event_types, **fields):
    record = {"event": "interaction", "user": "u", "item": "i", "timestamp": TIME, **fields}
    return "\n".join(json.dumps(record | {"type": event_type}) for event_type in event_types)


@pytest.mark.parametrize("context", ["", "type"])
@pytest.mark.parametrize("fields", [{}, {"event_id": "e"}])
def test_reimport_corrects_record_kind_stored_as_type(api, import_file, context, fields):
    content = build_metarank_file("purchase", **fields)
    import_file(content, event_type_column="event", context=context)
    assert list_values(api, "event_type") == ["interaction"]
    for _ in range(2):
        assert import_file(content) == (0, 1, 0)
        assert list_values(api, "event_type") == ["purchase"]
    assert api.get(f"/datasets/{api.dataset}").json()["stats"]["events"] == 1


@pytest.mark.parametrize(("context", "expected"), [("", (1, 1, 0)), ("context", (0, 2, 0))])
def test_stored_record_kind_matches_one_row(api, import_file, context, expected):
    record = {"event": "interaction", "user": "u", "item": "i", "timestamp": TIME}
    lines = [json.dumps(record | {"context": {"type": name}}) for name in ("purchase", "click")]
    import_file("\n".join(lines), context=context)
    assert import_file(build_metarank_file("click", "purchase")) == expected
    assert sorted(list_values(api, "event_type")) == ["click", "purchase"]


def test_remapping_keeps_distinct_events(api, import_file):
    import_file(build_metarank_file("click"), event_type_column="event", context="type")
    import_file(f"user_id,item_id,timestamp,event_type\nu,i,{TIME},page\nu,i,{TIME},view\n")
    assert post_events(api, {"event_type": "interaction", "context": {"source": "api"}}) == 1
    assert import_file(build_metarank_file("purchase")) == (1, 0, 0)
    expected = ["interaction", "page", "view", "interaction", "purchase"]
    assert list_values(api, "event_type") == expected


def test_reimport_adds_ratings_from_event_value_column(api, import_file):
    header = "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE\n"
    rows = [("a", "RATING", 4), ("a", "RATING", 2), ("a", "watch", 0.5), ("b", "RATING", 5)]
    rows += [("b", "RATING", "")]
    content = header + "".join(f"u,{item},{TIME},{kind},{value}\n" for item, kind, value in rows)
    assert import_file(content.replace("EVENT_VALUE", "PRICE")) == (3, 2, 0)
    assert import_file(content) == (2, 3, 0)
    assert import_file(content) == (0, 5, 0)
    assert list_values(api, "rating") == [4, None, None, 2, 5]


def test_different_rating_is_a_new_event(api, import_file):
    template = f"USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE\nu,i,{TIME},RATING,{{}}\n"
    import_file(template.format(3), context="EVENT_VALUE")
    assert import_file(template.format(4)) == (1, 0, 0)
    assert import_file(template.format(5)) == (1, 0, 0)
    assert import_file(template.format(3)) == (0, 1, 0)
    assert list_values(api, "rating") == [3, 4, 5]


def test_reimport_corrects_credit_note_type(api, import_file, server_database_url):
    content = f"user_id,item_id,timestamp,type\ncredited,i,{TIME},Credit Note\n"
    import_file(content)
    statement = "UPDATE events SET event_type = 'Credit Note' WHERE user_id = 'credited'"
    run_sql(server_database_url, statement)
    assert import_file(content) == (0, 1, 0)
    assert list_values(api, "event_type") == ["return"]


@pytest.mark.parametrize("has_event_ids", [False, True])
def test_reimport_corrects_import_time_from_date_columns(api, import_file, has_event_ids):
    id_column = "event_id" if has_event_ids else "row"
    content = f"user_id,item_id,year,month,day,{id_column}\nu,i,2024,3,15,x\nu,i,2024,3,16,y\n"
    digest = hashlib.sha256(f"{{}}{content}".encode()).hexdigest()[:16]
    stored_ids = ["x", "y"] if has_event_ids else [f"{digest}-2", f"{digest}-3"]
    import_file("user_id,item_id,event_id\n" + "".join(f"u,i,{key}\n" for key in stored_ids))
    for _ in range(2):
        assert import_file(content) == (0, 2, 0)
        assert list_values(api, "timestamp") == ["2024-03-15T00:00:00Z", "2024-03-16T00:00:00Z"]
