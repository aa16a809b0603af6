"""Refreshes that store event ids instead of arrays, and the throttling of many small models."""

import asyncio
import json

import pytest

from ctxrec.data.settings import LogSettings
from ctxrec.limits import DEFAULT_PARTITION_EVENTS
from ctxrec_service import tasks  # noqa: F401 (registers the job types)
from ctxrec_service.db.database import open_database
from ctxrec_service.models.deferred_refresh import MAX_DEFERRED_EVENTS
from ctxrec_service.models.rebuild_policy import enqueue_due_builds
from tests.service.shop import (
    START,
    create_events,
    create_shop_events,
    get_json,
    get_recommendations,
    post_events,
)
from tests.support.polling import wait_until
from tests.support.processes import run_sql

POPULAR = {"algorithm": "popular"}
MODEL_ID = """(SELECT m.id FROM models m JOIN datasets d ON d.id = dataset_id
               WHERE d.name = $1 AND m.name = 'default')"""


def test_refreshes_store_no_arrays_until_the_limit_and_match_a_build(
    api, new_api, wait_for_job, server_database_url
):
    def run_model_sql(statement):
        return run_sql(server_database_url, f"{statement} WHERE model_id = {MODEL_ID}", api.dataset)

    def add_and_compare(events):
        """Returns the digests of the stored arrays after the refresh."""
        version = get_recommendations(api)["version"]
        post_events(reference, events)
        event_count = get_json(reference.get(f"/datasets/{reference.dataset}"))["stats"]["events"]
        # As for an expensive model whose log has not changed much in size.
        get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": None}))
        run_model_sql(
            f"""UPDATE model_versions SET rest_until = now() + '1 day',
                tables_events = {event_count}, created_at = now() - interval '1 hour'"""
        )
        post_events(api, events)
        get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": 0}))
        wait_for_job(reference.put("/models/default", json=POPULAR))
        wait_until(lambda: get_recommendations(api)["version"] > version)
        actual, expected = (
            get_recommendations(client, n=50)["items"] for client in (api, reference)
        )
        assert {item["item_id"]: item["score"] for item in actual} == pytest.approx(
            {item["item_id"]: item["score"] for item in expected}
        )
        actual, expected = (get_json(client.get("/models/default")) for client in (api, reference))
        assert actual["versions"][0]["kind"] == "popularity"
        assert actual["versions"][0]["events"] == expected["versions"][0]["events"]
        assert actual["data_through"] == expected["data_through"]
        return set(run_model_sql("SELECT digest FROM model_arrays"))

    reference = new_api()
    for client in (api, reference):
        post_events(client, create_shop_events())
    wait_for_job(api.put("/models/default", json=POPULAR))
    digests = set(run_model_sql("SELECT digest FROM model_arrays"))
    assert add_and_compare(create_events("a", ["new", "tent"], START + 1e4)) == digests
    # The first event is a duplicate, whose id is never stored.
    assert add_and_compare(create_events("a", ["new", "mat", "newer"], START + 1e4)) == digests
    many = [
        event
        for user in range(MAX_DEFERRED_EVENTS // 2)
        for event in create_events(f"u{user}", ["newest", "mat"], START + 2e4)
    ]
    assert add_and_compare(many) != digests


def create_stale_models(database_url, dataset_count=1, byte_count=0, age_seconds=120):
    """Each dataset has an `auto` model of 100 events, and one event `age_seconds` old."""
    statements = f"""DO $$ BEGIN
        INSERT INTO datasets (name) SELECT 'shop' || generate_series(2, {dataset_count});
        INSERT INTO dataset_changes
        SELECT id, revision, 'added', 99 + revision, 99 + revision, 99 + revision, 99 + revision,
               now() - interval '{age_seconds} seconds'
        FROM datasets, generate_series(1, 2) revision;
        INSERT INTO model_versions
        SELECT id, id, 1, 'full', '{{"algorithm": "auto"}}', '{{}}', '{{}}', {byte_count},
               1, 100, 100, 0, 1, 1, 1, 100, 1, now(), 100,
               '{json.dumps(LogSettings().model_dump(mode="json"))}',
               now(), now(), now() - interval '1 hour'
        FROM models;
        UPDATE models SET live_id = id, last_number = 1;
        PERFORM setval('model_versions_id_seq', 100);
        END $$"""
    run_sql(database_url, statements)


def count_scheduled_jobs(database_url):
    """Runs the scheduler once, and returns the number of all jobs by kind."""

    async def run():
        async with open_database(database_url) as database, database.engine.begin() as connection:
            await enqueue_due_builds(connection)

    asyncio.run(run())
    return dict(run_sql(database_url, "SELECT kind, count(*) FROM jobs GROUP BY kind"))


@pytest.mark.parametrize(
    ("dataset_count", "byte_count", "expected_kind"),
    [(10, 0, "rebuild"), (12, 0, "refresh"), (1, 400_000, "rebuild"), (1, 600_000, "refresh")],
)
def test_small_auto_models_are_refreshed_if_training_costs_too_much(
    database_url, dataset_count, byte_count, expected_kind
):
    create_stale_models(database_url, dataset_count, byte_count)
    assert count_scheduled_jobs(database_url) == {expected_kind: dataset_count}


@pytest.mark.parametrize(
    ("event_count", "is_importing", "expected"),
    [(2_000, False, {"rebuild": 1}), (500, False, {}), (2_000, True, {"import": 1})],
)
def test_bulk_import_is_built_without_the_delay(database_url, event_count, is_importing, expected):
    create_stale_models(database_url, age_seconds=0)
    run_sql(database_url, "INSERT INTO imports VALUES (1, 1, 102, 101 + $1::int)", event_count)
    if is_importing:
        run_sql(
            database_url, "INSERT INTO jobs (dataset_id, kind, params) VALUES (1, 'import', '{}')"
        )
    assert count_scheduled_jobs(database_url) == expected


def test_first_import_is_built_without_the_delay(new_api):
    api = new_api(rebuild_after_seconds=3_600)
    api.post("/imports", content="user_id,item_id\na,tent\nb,tent\n").raise_for_status()
    wait_until(lambda: api.get("/models/default").json()["version"], 60)


def test_too_many_new_events_for_a_refresh_end_the_cooldown(api, wait_for_job, server_database_url):
    post_events(api, create_shop_events())
    wait_for_job(api.put("/models/default", json=POPULAR))
    run_sql(
        server_database_url,
        f"""UPDATE model_versions SET events = events - {DEFAULT_PARTITION_EVENTS},
            rest_until = now() + '1 day', created_at = now() - interval '1 hour'
            WHERE model_id = {MODEL_ID}""",
        api.dataset,
    )
    post_events(api, create_events("a", ["new"]))
    get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": 0}))
    wait_until(lambda: get_recommendations(api)["version"] > 1)
    assert get_json(api.get("/models/default"))["versions"][0]["kind"] == "full"
