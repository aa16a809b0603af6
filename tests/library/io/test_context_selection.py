"""Default context holds only values that many users share."""

import json
from collections import defaultdict

import numpy as np
import pytest

import ctxrec
from ctxrec.io.formats.csv import CsvTable
from ctxrec.io.formats.json import JsonTable
from ctxrec.io.reader import open_reader

DEVICES = ["phone", "tablet"]


def build_columns(users, **extra_columns):
    """One row for each entry of `users`. An extra column is a function of the user number."""
    return {
        "user": [f"u{user}" for user in users],
        "item": [f"i{row % 7}" for row in range(len(users))],
        "ts": [1_700_000_000 + row for row in range(len(users))],
    } | {name: list(map(make_value, users)) for name, make_value in extra_columns.items()}


def collect_context(events):
    values = defaultdict(set)
    for event in events:
        for key, value in event.get("context", {}).items():
            values[key].add(value)
    return dict(values)


def get_street(user):
    return f"{user} Test Road"


def get_device(user):
    return DEVICES[user % 2]


@pytest.mark.parametrize(
    "users",
    [
        pytest.param(list(range(12)) * 3, id="small file"),
        pytest.param([0] * 900 + list(range(1, 30)), id="one heavy user"),
        pytest.param([0, 1, 2] * 4_000 + list(range(3, 200)), id="few users in the sample"),
    ],
)
@pytest.mark.parametrize("column", ["Delivery Line 1", "xq", "context.line"])
def test_personal_column_is_omitted_whatever_its_name(load, users, column):
    loaded = load(build_columns(users, device=get_device, **{column: get_street}))
    assert collect_context(loaded.events) == {"device": set(DEVICES)}
    assert all("context" in event for event in loaded.events)
    assert loaded.summary.ignored == [column]
    assert repr(column) in loaded.summary.notes[0]


@pytest.mark.parametrize(
    "make_value",
    [
        pytest.param(lambda user: get_street(user) if user % 100 == 0 else "", id="sparse"),
        pytest.param(lambda user: get_street(user // 4), id="households"),
        pytest.param(lambda user: get_street(user // 6), id="many sessions for each person"),
        pytest.param(lambda user: f"192.0.2.{user % 3}", id="shared IPv4"),
        pytest.param(lambda user: f"2001:db8::{user % 3}", id="shared IPv6"),
        pytest.param(lambda user: f"+44 20 7946 000{user % 3}", id="shared phone number"),
        pytest.param(lambda user: f"desk{user % 3}@example.com", id="shared email address"),
    ],
)
def test_column_that_describes_individuals_is_omitted(load, make_value):
    assert collect_context(load(build_columns(range(1_200), xq=make_value)).events) == {}


def test_file_of_one_user_has_no_default_context(load):
    assert collect_context(load(build_columns([0] * 50, xq=get_street)).events) == {}


def test_rare_values_of_a_shared_column_are_omitted(load):
    columns = build_columns(range(40), delivery=lambda u: get_street(u) if u > 34 else "pickup")
    assert collect_context(load(columns).events) == {"delivery": {"pickup"}}


def test_users_are_counted_across_chunks_and_personal_values_may_start_late():
    users = [0] * 100_000 + list(range(1, 40))
    columns = build_columns(users, device=get_device, xq=lambda u: get_street(u) if u else None)
    actual = {key: set(c.labels) for key, c in ctxrec.read(columns).context.items()}
    assert actual == {"device": set(DEVICES)}


def test_nested_fields_follow_the_same_rule(load):
    records = [
        {"user_id": user, "item_id": "i", "timestamp": 1_700_000_000}
        | {"context": {"locale": "en", "line": get_street(user), "tags": ["a"]}}
        | {"traits": {"line": get_street(user), "plan": "free"}}
        for user in range(8)
    ]
    text = "\n".join(map(json.dumps, records))
    assert collect_context(load(text).events) == {"locale": {"en"}, "traits.plan": {"free"}}


def test_requested_columns_and_exports_keep_every_value(load):
    loaded = load(build_columns([0], xq=get_street), context="xq")
    assert loaded.events[0]["context"] == {"xq": "0 Test Road"}
    record = {"user_id": "u", "item_id": "i", "event_type": "view", "context": {"shop": "north"}}
    for timestamp, options in [
        ("2024-03-04T19:30:00.000000Z", {}),
        ("2024-03-04", {"context": "context"}),
    ]:
        loaded = load(json.dumps(record | {"timestamp": timestamp}), **options)
        assert loaded.events[0]["context"] == {"shop": "north"}


@pytest.mark.parametrize("seed", range(20))
def test_kept_values_match_a_direct_count(load, seed):
    generator = np.random.default_rng(seed)
    users = generator.integers(0, generator.integers(3, 60), 150).tolist()
    values = [f"v{n % 40}" for n in generator.zipf(generator.uniform(1.05, 2), 150)]
    users_by_value = defaultdict(set)
    for user, value in zip(users, values, strict=True):
        users_by_value[value].add(user)
    counts = {value: len(members) for value, members in users_by_value.items()}
    expected = {value for value, count in counts.items() if count >= 5}
    if sum(counts[value] for value in expected) <= sum(counts.values()) / 2:
        expected = set()
    events = load(build_columns(users) | {"xq": values}).events
    actual = [event.get("context", {}).get("xq") for event in events]
    assert actual == [value if value in expected else None for value in values]


def test_prefixed_column_keeps_its_key_whatever_its_name(load):
    loaded = load(build_columns(range(5), **{"context.Brand": lambda user: "x"}))
    assert loaded.events[0]["context"] == {"Brand": "x"}


def test_column_with_more_values_than_are_counted_is_omitted_with_a_note(load):
    summary = load(build_columns(range(20_001), xq=get_street)).summary
    assert summary.context == []
    assert "'xq'" in summary.notes[0]


def test_spellings_of_one_value_are_counted_together(load):
    spellings = ["Perú", "PERÚ", "Peru\u0301", "Perú.", "perú"]
    actual = load(build_columns(range(5), country=spellings.__getitem__)).summary.context
    assert actual == ["country"]


def test_user_with_two_id_spellings_counts_once(load):
    # The sample has only the spelling `1.0`, so the reader merges it with the later `1`.
    users = [f"{row % 3}.0" for row in range(10_000)] + ["0", "1", "2"]
    text = "user,item,xq\n" + "".join(f"{user},i,1 Test Road\n" for user in users)
    events = load(text).events
    assert {event["user_id"] for event in events} == {"0", "1", "2"}
    assert collect_context(events) == {}


@pytest.mark.parametrize(("max_cache_bytes", "parse_count"), [(0, 2), (5 * 2**20, 2), (2**30, 1)])
def test_file_is_parsed_once_if_it_fits_the_cache(
    tmp_path, monkeypatch, max_cache_bytes, parse_count
):
    path = tmp_path / "log.csv"
    rows = "".join(f"u{user},{'i' * 200},{get_device(user)}\n" for user in range(30_000))
    path.write_text(f"user,item,device\n{rows}u,i,watch\nu,i,phone,extra\n")
    completed_passes, iter_chunks = [], CsvTable.iter_chunks

    def record_pass(table):
        yield from iter_chunks(table)
        completed_passes.append(table)

    monkeypatch.setattr(CsvTable, "iter_chunks", record_pass)
    with open_reader(path, max_cache_bytes=max_cache_bytes) as reader:
        contexts = [text for batch in reader for text in batch.events["context"].to_pylist()]
    assert contexts == ['{"device":"phone"}', '{"device":"tablet"}'] * 15_000 + [None]
    assert [row.line for row in reader.get_summary().problems] == [30_003]
    assert len(completed_passes) == parse_count


def test_nested_json_is_parsed_once_and_keeps_its_type_errors(tmp_path, monkeypatch):
    records = [
        {"user": f"u{n}", "device": get_device(n), "items": [{"item_id": "a"}, {"item_id": "b"}]}
        for n in range(20)
    ]
    records[3]["items"][1]["item_id"] = True
    records[5]["user"] = ["u5"]
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    started_passes, iter_chunks = [], JsonTable.iter_chunks

    def record_pass(table):
        started_passes.append(table)
        return iter_chunks(table)

    monkeypatch.setattr(JsonTable, "iter_chunks", record_pass)
    with open_reader(path, max_cache_bytes=2**20) as reader:
        summary = reader.dry_run()
    assert (summary.rows, summary.context, len(started_passes)) == (37, ["device"], 1)
    assert [(row.line, row.reason) for row in summary.problems] == [
        (4, "item_id is not text or a number"),
        *[(6, "user_id is not text or a number")] * 2,
    ]
