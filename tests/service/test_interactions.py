"""Posting and listing events."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.service.shop import get_event_count, list_events
from tests.support.processes import run_sql

EVENT = {"user_id": "u1", "item_id": "tent", "timestamp": "2024-07-04T19:30:00+02:00"}


def post_events(api, body):
    response = api.post("/interactions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["accepted"], response.json()["duplicates"]


def test_event_round_trips(api):
    event = {
        "user_id": "a/b ü",
        "item_id": "007",
        "timestamp": "2024-07-04T17:30:00.000123Z",
        "event_type": "purchase",
        "rating": 4.1,
        "context": {"device": 'a "phone"\n'},
        "event_id": "order-1",
        "recommendation_id": "r",
    }
    assert post_events(api, event) == (1, 0)
    assert list_events(api) == list_events(api, user_id="a/b ü") == [event]


def test_defaults_and_conversions(api):
    context = {"screen": 5, "app": True, "absent": None}
    post_events(api, {"user_id": 7, "item_id": 10**30, "context": context})
    [event] = list_events(api)
    assert (event["user_id"], event["item_id"]) == ("7", str(10**30))
    assert (event["event_type"], event["context"]) == ("view", {"screen": "5", "app": "true"})


def test_naive_timestamps_use_dataset_timezone(new_api):
    api = new_api(timezone="Europe/Prague")
    timestamps = ["2024-07-04", "2024-07-04T00:00", "2024-07-03T22:00Z", 1720044000, 1720044000000]
    events = [{**EVENT, "timestamp": timestamp} for timestamp in timestamps]
    assert post_events(api, events) == (1, 4)
    assert list_events(api)[0]["timestamp"] == "2024-07-03T22:00:00Z"


def test_event_differing_in_any_field_is_not_a_duplicate(api):
    changes = [
        {},
        {"user_id": "u2"},
        {"item_id": "stove"},
        {"timestamp": "2024-07-04T17:30:00.000001Z"},
        {"event_type": "cart"},
        {"rating": 0},
        {"context": {"a": "x", "b": "y"}},
        {"context": {"a": "y", "b": "x"}},
        {"event_id": "x"},
        {"recommendation_id": "x"},
    ]
    batch = [{**EVENT, **change} for change in changes]
    assert post_events(api, batch + batch) == (10, 10)
    equivalent_changes = [
        {"context": {"b": "y", "a": "x"}},
        {"context": {}},
        {"event_type": "view"},
    ]
    assert post_events(api, [{**EVENT, **change} for change in equivalent_changes]) == (0, 3)
    assert get_event_count(api) == 10


def test_events_without_id_or_timestamp_are_never_duplicates(api):
    event = {"user_id": "u", "item_id": "i"}
    assert post_events(api, [event] * 500) == (500, 0)
    assert post_events(api, event) == (1, 0)


def test_retry_with_event_id_and_no_timestamp_is_a_duplicate(api):
    event = {"user_id": "u", "item_id": "i", "event_id": "e"}
    assert post_events(api, [event, event]) == (1, 1)
    assert post_events(api, event) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [{"user_id": "x"}, {"item_id": "x"}, {"timestamp": 5}, {"rating": 1}, {"context": {"a": "b"}}],
)
def test_reused_event_id_returns_409_and_stores_nothing(api, change):
    first = {**EVENT, "event_id": "e"}
    assert api.post("/interactions", json=[first, {**first, **change}]).status_code == 409
    post_events(api, first)
    response = api.post("/interactions", json=[EVENT, {**first, **change}])
    assert response.status_code == 409
    assert "Row 1" in response.text
    assert f"different {next(iter(change))};" in response.text
    assert get_event_count(api) == len(list_events(api)) == 1


def test_invalid_event_returns_422_with_row_and_field(api):
    invalid_values = {
        "user_id": ["", "x" * 257, "a\0", "\ud800", 1.5, True, None, [], 10**300],
        "timestamp": ["soon", -1, 1e300, float("nan"), 10**400, True, time.time() + 90_000, "nan"],
        "rating": [float("nan"), float("inf"), "4", True, 1e300, 10**400],
        "event_type": ["", "\0"],
        "context": [
            "mobile",
            {"a": {}},
            {"a": "\0"},
            {"\ud800": "a"},
            {"": "a"},
            {"a": float("nan")},
            {"a": "x" * 257},
            {str(key): "a" for key in range(33)},
        ],
        "colour": ["red"],
    }
    for field, values in invalid_values.items():
        for value in values:
            response = api.post(
                "/interactions", content=json.dumps([EVENT, {**EVENT, field: value}])
            )
            assert response.status_code == 422, (field, value)
            assert response.json()["detail"][0]["loc"][:3] == ["body", 1, field]
    assert list_events(api) == []


def test_invalid_body_returns_422(api):
    too_many = json.dumps([EVENT] * 10_001)
    for body in [b"", b"{", b"\xff\xfe{", b"null", b"[1]", b"[" * 100_000, b"1" * 5_000, too_many]:
        assert api.post("/interactions", content=body).status_code == 422, body[:20]
    assert post_events(api, []) == (0, 0)


def test_unknown_parameter_or_dataset_is_rejected(api):
    for method in ("GET", "POST", "DELETE"):
        assert "datset" in api.request(method, "/interactions?datset=x", json=EVENT).text
        assert api.request(method, "/interactions?dataset=%00", json=EVENT).status_code == 422
        assert api.request(method, "/interactions?dataset=none", json=EVENT).status_code == 404
    assert api.get("/interactions?cursor=nonsense").status_code == 422


def test_overlapping_batches_store_each_event_once(api):
    events = [{**EVENT, "timestamp": n, "event_id": n if n % 2 else None} for n in range(300)]
    batches = [random.Random(seed).sample(events, 200) for seed in range(12)]
    with ThreadPoolExecutor(6) as pool:
        accepted = sum(
            accepted for accepted, _ in pool.map(lambda body: post_events(api, body), batches)
        )
    distinct = {event["timestamp"] for batch in batches for event in batch}
    assert accepted == get_event_count(api) == len(list_events(api)) == len(distinct)


def test_invalid_request_does_not_fail_others_in_its_group_commit(api):
    post_events(api, {**EVENT, "event_id": "used"})
    overrides = [{}, {"event_id": "used"}, {"timestamp": "soon"}]
    bodies = [{**EVENT, "item_id": n, **overrides[n % 3]} for n in range(90)]
    with ThreadPoolExecutor(12) as pool:
        statuses = list(
            pool.map(lambda body: api.post("/interactions", json=body).status_code, bodies)
        )
    assert statuses == [200, 409, 422] * 30
    assert get_event_count(api) == 31


@pytest.mark.parametrize("params", [{}, {"user_id": "1"}])
def test_pagination_returns_all_events_in_arrival_order(api, params):
    post_events(api, [{"user_id": n % 2, "item_id": n, "timestamp": 100 - n} for n in range(20)])
    item_ids, cursor = [], ""
    while cursor is not None:
        page = api.get("/interactions", params={"limit": 5, "cursor": cursor, **params}).json()
        item_ids += [int(event["item_id"]) for event in page["events"]]
        cursor = page["next_cursor"]
    assert item_ids == list(range(1, 20, 2) if params else range(20))


def test_accepted_counts_match_reference_set(new_api):
    api = new_api()
    event = st.fixed_dictionaries(
        {"user_id": st.sampled_from("ab"), "item_id": st.just("i"), "timestamp": st.integers(0, 3)},
        optional={"rating": st.integers(0, 1), "context": st.just({"k": "v"})},
    )
    seen_events = set()

    @settings(max_examples=30)
    @given(st.lists(event, max_size=5))
    def check(batch):
        new_events = {json.dumps(event, sort_keys=True) for event in batch} - seen_events
        seen_events.update(new_events)
        assert post_events(api, batch) == (len(new_events), len(batch) - len(new_events))

    check()
    assert get_event_count(api) == len(seen_events)


def test_database_outage_returns_503_then_recovers(api, postgres, server_database_url):
    [(name,)] = run_sql(server_database_url, "SELECT current_database()")
    disconnect = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = $1"
    run_sql(postgres.url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    try:
        run_sql(postgres.url, disconnect, name)
        for response in (api.post("/interactions", json=EVENT), api.get("/interactions")):
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    finally:
        run_sql(postgres.url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert post_events(api, EVENT) == (1, 0)
    assert len(list_events(api)) == 1
