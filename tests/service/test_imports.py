"""File imports: deduplication, rejected rows and concurrency."""

import asyncio
import csv
import gzip
import io
import json
from contextlib import contextmanager

import asyncpg
import pytest

from tests.service.shop import get_event_count, list_events
from tests.support.polling import wait_until
from tests.support.processes import run_sql

HEADER = "user_id,item_id,timestamp\n"
FILE = HEADER + "ann,007,2024-07-04T10:00:00\nbob,NA,2024-07-05T10:00:00\n"


@pytest.fixture
def import_file(api, wait_for_job):
    def run_import(file, **options):
        return wait_for_job(api.post("/imports", content=file, params=options))["result"]

    return run_import


def get_counts(result):
    return result["accepted"], result["duplicates"], result["rejected"]


def get_rejected_rows(api, result):
    response = api.get(f"/imports/{result['import_id']}/rejected")
    return list(csv.DictReader(io.StringIO(response.raise_for_status().text)))


@contextmanager
def start_blocked_import(api, url, file):
    """Starts an import whose last row blocks on an uncommitted, equal event."""
    insert_uncommitted = """INSERT INTO events (dataset_id, id, user_id, item_id, time, event_type)
        SELECT id, -1, 'blocker', 'blocker', 1000000000, 'view' FROM datasets WHERE name = $1"""
    find_blocked = "SELECT 1 FROM pg_stat_activity WHERE $1 = ANY(pg_blocking_pids(pid))"
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(url))
        try:
            runner.run(connection.execute("BEGIN"))
            runner.run(connection.execute(insert_uncommitted, api.dataset))
            response = api.post("/imports", content=file + "blocker,blocker,2001-09-09T01:46:40\n")
            wait_until(lambda: run_sql(url, find_blocked, connection.get_server_pid()))
            yield response
        finally:
            runner.run(connection.close())


def test_import_is_idempotent_and_can_be_undone(api, import_file):
    api.put(f"/datasets/{api.dataset}", json={"timezone": "Europe/Prague"})
    posted = {"user_id": "ann", "item_id": "007", "timestamp": "2024-07-04T10:00:00"}
    api.post("/interactions", json=posted)
    first = import_file(FILE)
    assert get_counts(first) == (1, 1, 0)
    assert get_counts(import_file(gzip.compress(FILE.encode()))) == (0, 2, 0)
    assert [event["item_id"] for event in list_events(api)] == ["007", "NA"]
    api.post("/interactions", json={**posted, "item_id": "later"})
    deletion = api.delete("/interactions", params={"import_id": first["import_id"]})
    assert deletion.json() == {"deleted": 1}
    assert [event["item_id"] for event in list_events(api)] == ["007", "later"]
    assert api.delete("/interactions?import_id=none").status_code == 404


def test_import_without_timestamps_keeps_all_rows_and_is_idempotent(import_file):
    file = "user_id,item_id\nann,tent\nann,tent\n"
    assert get_counts(import_file(file)) == (2, 0, 0)
    assert get_counts(import_file(file)) == (0, 2, 0)


def test_dry_run_applies_options_and_stores_nothing(api, import_file):
    options = {"columns": "item_id,user_id,timestamp,shop,note", "context": "shop"}
    result = import_file("tent;ann;03/04/2024;north;x\n", date_order="dmy", dry_run=True, **options)
    assert (result["rows"], result["accepted"]) == (1, 0)
    assert result["first_time"] == "2024-04-03T00:00:00Z"
    assert result["preview"][0]["context"] == {"shop": "north"}
    assert get_event_count(api) == 0


def test_rejected_rows_are_counted_and_can_be_downloaded(api, import_file):
    rows = ["a,i,1,e1", "=cmd(),i,never,e2", "b,i,1,e1", "a,i,1,e1", "c,i,1,e3"]
    result = import_file("\n".join(["user_id,item_id,timestamp,event_id", *rows]))
    assert get_counts(result) == (2, 1, 2)
    unparsable, reused = get_rejected_rows(api, result)
    assert (unparsable["line"], reused["line"]) == ("3", "4")
    assert unparsable["row"].startswith("'=cmd()")
    assert reused["reason"] == "event_id: already used by an event with a different user_id"


@pytest.mark.parametrize("rows", ["a,i,1,e\nb,i,no,f\nc,i,no,g", "a,i,1,e\nb,i,1,e\nc,i,1,e"])
def test_import_fails_if_most_rows_are_rejected(api, wait_for_job, rows):
    response = api.post("/imports", content="user_id,item_id,timestamp,event_id\n" + rows)
    assert "line 3:" in wait_for_job(response, "failed")["error"].lower()
    assert list_events(api) == []


def test_invalid_upload_is_rejected_without_a_job(api):
    assert api.post("/imports", content=b"").status_code == 422
    assert "--data-binary" in api.post("/imports", files={"file": FILE}).text
    assert api.post("/imports?date_order=x", content=FILE).status_code == 422
    assert api.post("/imports?dataset=none", content=FILE).status_code == 404


def test_item_file_is_imported(api, import_file):
    assert get_counts(import_file("item_id,title\n007,Tent\n")) == (1, 0, 0)
    assert api.get("/items").json()["items"][0]["title"] == "Tent"


def test_duplicate_in_a_later_batch_is_detected(api, import_file):
    rows = [f"user-{n // 100},item,{1_700_000_000 + n}\n" for n in range(200_000)]
    assert get_counts(import_file(HEADER + "".join(rows) + rows[0])) == (200_000, 1, 0)
    api.delete(f"/datasets/{api.dataset}")


def test_running_import_is_invisible_and_blocks_only_its_own_events(
    api, wait_for_job, server_database_url
):
    imported_event = {"user_id": "bob", "item_id": "NA", "timestamp": "2024-07-05T10:00:00"}
    with start_blocked_import(api, server_database_url, FILE) as response:
        actual = api.post("/interactions", json={**imported_event, "item_id": "other"}).status_code
        assert actual == 200
        assert api.post("/interactions", json=imported_event).status_code == 503
        assert get_event_count(api) == len(list_events(api)) == 1
    assert get_counts(wait_for_job(response)["result"]) == (3, 0, 0)
    assert api.post("/interactions", json=imported_event).json()["duplicates"] == 1
    assert get_event_count(api) == len(list_events(api)) == 4


def test_killed_import_is_retried_without_duplicates(api, wait_for_job, server_database_url):
    kill = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND query LIKE 'COPY "events"%'"""
    with start_blocked_import(api, server_database_url, FILE) as response:
        assert run_sql(server_database_url, kill)
    job = wait_for_job(response)
    assert (job["attempts"], get_counts(job["result"])) == (2, (3, 0, 0))
    assert get_event_count(api) == len(list_events(api)) == 3


def test_import_applies_concurrent_merges_and_erasures(api, wait_for_job, server_database_url):
    with start_blocked_import(api, server_database_url, FILE) as response:
        api.post("/users/merge", json={"source": "bob", "target": "robert"})
        erasure = api.delete("/users?user_id=ann")
    wait_for_job(erasure)
    assert "ann" not in json.dumps(api.get(response.headers["Location"]).json())
    assert [event["user_id"] for event in list_events(api)] == ["robert", "blocker"]
    assert get_event_count(api) == 2
