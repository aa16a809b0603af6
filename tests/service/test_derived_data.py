"""Invalidation of cached profiles and statistics, and builds whose input data is missing."""

import pytest

from ctxrec_service.contexts.repository import MAX_SMALL_DATASET_EVENTS
from ctxrec_service.datasets.stats import MAX_INLINE_STATS_EVENTS
from tests.service.shop import (
    KNN,
    START,
    create_events,
    create_shop_events,
    get_json,
    post_events,
    seed_dataset,
)
from tests.support.polling import wait_until
from tests.support.processes import run_sql

CONFIGS_WITH_MISSING_INPUT = [
    {**KNN, "segmentation": {"factor": "weather"}},
    {"algorithm": "rating_knn"},
]


def inflate_event_count(database_url, api, event_count):
    """Adds `event_count` to the stored count, so that the dataset is treated as large."""
    run_sql(
        database_url,
        """UPDATE dataset_changes SET event_count = event_count + $2
           WHERE dataset_id = (SELECT id FROM datasets WHERE name = $1)""",
        api.dataset,
        event_count,
    )


def import_item(api, wait_for_job, item_id):
    rows = (f"visitor-{n},{item_id},{START + n},tv" for n in range(30))
    content = "\n".join(["user_id,item_id,timestamp,device", *rows])
    return wait_for_job(api.post("/imports?context=device", content=content))["id"]


def test_large_dataset_profile_is_invalidated_except_by_posted_events(
    api, wait_for_job, server_database_url
):
    def get_typical_items():
        contexts = get_json(api.get("/contexts/device/items"))["contexts"]
        return {item["item_id"]: item["events"] for item in contexts.get("tv", [])}

    post_events(api, create_events("u", ["tent"] * 40, context={"device": "phone"}))
    inflate_event_count(server_database_url, api, MAX_SMALL_DATASET_EVENTS)
    assert get_typical_items() == {}
    import_id = import_item(api, wait_for_job, "old")
    assert get_typical_items() == {"old": 30}

    get_json(api.delete(f"/interactions?import_id={import_id}"))
    post_events(api, create_events("a", ["new"] * 30, context={"device": "tv"}))
    post_events(api, create_events("b", ["new"] * 5, context={"device": "tv"}))
    assert get_typical_items() == {"new": 35}
    get_json(api.post("/users/merge", json={"source": "b", "target": "a"}))
    assert get_typical_items() == {"new": 30}
    get_json(api.put(f"/datasets/{api.dataset}", json={"negative_event_types": ["view"]}))
    assert get_typical_items() == {}


def test_large_dataset_statistics_exclude_deleted_events(api, wait_for_job, server_database_url):
    def get_stats():
        return get_json(api.get(f"/datasets/{api.dataset}"))["stats"]

    post_events(api, create_events("u", ["tent"]))
    import_id = import_item(api, wait_for_job, "old")
    assert get_stats()["items"] == 2
    inflate_event_count(server_database_url, api, MAX_INLINE_STATS_EVENTS)
    get_json(api.delete(f"/interactions?import_id={import_id}"))
    assert get_stats()["items"] in (None, 1)
    wait_until(lambda: get_stats()["current"], seconds=45)
    assert get_stats()["items"] == 1
    api.delete(f"/datasets/{api.dataset}")


@pytest.mark.parametrize("config", CONFIGS_WITH_MISSING_INPUT, ids=["factor", "ratings"])
def test_build_and_evaluation_report_same_missing_input(api, wait_for_job, config):
    wait_for_job(api.put("/models/m", json=config))  # The dataset is still empty.
    post_events(api, create_shop_events())
    build = wait_for_job(api.put("/models/m", json=config), "failed")
    evaluation = wait_for_job(api.post("/evaluate", json={"models": [config]}), "failed")
    assert build["error"] == evaluation["error"]
    assert get_json(api.get("/models/m"))["version"] == 1


def test_model_is_purged_and_rebuilt_after_its_input_is_erased(api, wait_for_job):
    post_events(api, create_shop_events() + create_events("rater", ["tent", "mat"], rating=5))
    wait_for_job(api.put("/models/default", json={"algorithm": "rating_knn"}))
    wait_for_job(api.delete("/users?user_id=rater"))
    post_events(api, create_events("late", ["tent"]))
    get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": 0}))
    wait_until(lambda: get_json(api.get("/models/default"))["version"] > 1)
    assert "needs ratings" in get_json(api.get("/models/default"))["last_error"]


def test_cancelled_rebuild_is_not_counted_as_failure(api, wait_for_job, server_database_url):
    seed_dataset(api, wait_for_job)
    wait_for_job(api.put("/models/default", json={"algorithm": "popular"}))
    # A running job under the same key keeps the rebuild in the queue.
    run_sql(
        server_database_url,
        """INSERT INTO jobs (kind, dataset_id, params, key, status, due_at)
           SELECT 'rebuild', dataset_id, jsonb_build_object('model_id', models.id),
               'build:' || dataset_id || ':default', status, now() + interval '1 hour'
           FROM models JOIN datasets ON datasets.id = dataset_id,
               unnest(ARRAY['running', 'queued']) status
           WHERE datasets.name = $1""",
        api.dataset,
    )
    get_json(api.post("/models/default/rollback"))
    response = get_json(api.get("/jobs?kind=rebuild"))
    assert [job["status"] for job in response["jobs"]] == ["cancelled"] * 2
    gauge = f'ctxrec_model_build_failures{{dataset="{api.dataset}",model="default"}} 0.0'
    assert gauge in api.get("/metrics").text


def test_erasure_reports_whether_user_was_found(api, wait_for_job):
    post_events(api, create_events("u", ["tent", "mat"]))
    get_json(api.post("/users/merge", json={"source": "visitor", "target": "no-events"}))
    for user_id, expected in [("u", (True, 2)), ("u", (False, 0)), ("visitor", (True, 0))]:
        response = api.delete(f"/users?user_id={user_id}")
        assert response.status_code == 202
        assert (response.json()["found"], response.json()["deleted"]) == expected
    assert wait_for_job(response)["result"] == {"deleted": 0}


def test_dashboard_deletion_without_match_returns_404(api, wait_for_job):
    form = {"job": import_item(api, wait_for_job, "old")}
    get_json(api.post("/dashboard/actions/undo-import", data=form))
    for action, message in [("undo-import", "Nothing was deleted"), ("end-split", "no traffic")]:
        response = api.post(f"/dashboard/actions/{action}", data=form)
        assert response.status_code == 404
        assert message in response.text
