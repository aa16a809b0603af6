"""An item that starts trending is recommended after a minute, with every setting at its default."""

import time

import pytest

from ctxrec.synthetic.generator import Shape, generate_interactions
from tests.service.shop import (
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
)
from tests.support.polling import wait_until
from tests.support.processes import run_sql

USER_COUNT = 600
DATASET_FILTER = "dataset_id = (SELECT id FROM datasets WHERE name = $1)"
MODEL_FILTER = f"model_id IN (SELECT id FROM models WHERE {DATASET_FILTER})"
JOB_BY_KIND = {"tables": "rebuild", "popularity": "refresh"}


def generate_recent_events():
    interactions = generate_interactions(Shape(users=USER_COUNT, items=150, events=6_000))
    times = (interactions.timestamps - interactions.timestamps.max() + time.time() - 600).tolist()
    rows = zip(
        interactions.user_ids.to_strings(), interactions.item_ids.to_strings(), times, strict=True
    )
    return [
        {"user_id": user, "item_id": item, "timestamp": timestamp} for user, item, timestamp in rows
    ]


@pytest.mark.parametrize(
    ("cooldown", "event_count", "kind"),
    [("0", USER_COUNT, "tables"), ("1 hour", USER_COUNT, "popularity"), ("0", 60, "popularity")],
)
def test_trending_item_is_recommended_within_default_rebuild_delay(
    api, wait_for_job, server_database_url, cooldown, event_count, kind
):
    def run_dataset_sql(statement):
        run_sql(server_database_url, statement, api.dataset)

    post_events(api, generate_recent_events())
    wait_for_job(api.put("/models/default", json={"algorithm": "auto"}))
    run_dataset_sql(
        f"""UPDATE model_versions SET rest_until = now() + '{cooldown}',
            relearn_at = now() + '1 day', created_at = now() - interval '1 hour'
            WHERE {MODEL_FILTER}"""
    )
    default_delay = get_json(api.get("/datasets/default"))["rebuild_after_seconds"]
    get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": default_delay}))
    users = [f"u{10 * n % USER_COUNT}" for n in range(event_count)]
    post_events(api, [{"user_id": user, "item_id": "trending"} for user in users])

    run_dataset_sql(
        f"UPDATE dataset_changes SET created_at = created_at - interval '60 s' "
        f"WHERE {DATASET_FILTER}"
    )
    # Less than `default_delay`, which the aged changes must not wait for again.
    [job] = wait_until(
        lambda: get_json(api.get(f"/jobs?kind={JOB_BY_KIND[kind]}"))["jobs"], seconds=55
    )
    result = wait_for_job(job)["result"]
    assert result["kind"] == kind
    wait_until(lambda: get_recommendations(api)["version"] == result["version"])
    assert "trending" in get_recommended_ids(api)
    assert any(
        "trending" in get_item_ids(get_recommendations(api, user_id=f"u{n}"), "model")
        for n in range(1, USER_COUNT, 10)
    )
