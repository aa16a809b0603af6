"""Building, replacing, rolling back and gating models, through the API."""

import asyncio
import hashlib
import random
import re

import pytest

from ctxrec_service.datasets.changes import prune_changes
from ctxrec_service.db.database import open_database
from tests.support.logs import generate_genre_columns
from tests.support.polling import wait_until
from tests.support.processes import run_sql

START = 1_700_000_000
POPULAR = {"algorithm": "popular"}
ITEM_KNN = {"algorithm": "item_knn"}


def post_pairs(api, *pairs, start=START):
    events = [
        {"user_id": user, "item_id": item, "timestamp": start + index}
        for index, (user, item) in enumerate(pairs)
    ]
    api.post("/interactions", json=events).raise_for_status()


def get_model(api, name="m"):
    return api.get(f"/models/{name}").raise_for_status().json()


def get_response(api, name="m", **query):
    return api.get("/recommendations", params={"model": name, **query}).raise_for_status().json()


def get_item_ids(api, name="m", **query):
    return [item["item_id"] for item in get_response(api, name, **query)["items"]]


def enable_immediate_rebuilds(api):
    api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": 0}).raise_for_status()


@pytest.fixture
def run_model_sql(api, server_database_url):
    """Runs a statement in which `{dataset_filter}` selects this dataset's versions or arrays."""
    dataset_filter = """model_id IN (
        SELECT models.id FROM models JOIN datasets ON datasets.id = dataset_id
        WHERE datasets.name = $1)"""
    return lambda statement: run_sql(
        server_database_url, statement.format(dataset_filter=dataset_filter), api.dataset
    )


def test_default_model_exists_and_delete_returns_409(api):
    models = api.get("/models").json()["models"]
    actual = [(m["name"], m["version"], m["config"]["algorithm"]) for m in models]
    assert actual == [("default", None, "auto")]
    assert api.delete("/models/default").status_code == 409


@pytest.mark.parametrize("pairs", [[], [("u", "a")]])
def test_empty_or_single_event_dataset_builds_and_serves(api, wait_for_job, pairs):
    if pairs:
        post_pairs(api, *pairs)
    response = api.put("/models/default", json={"algorithm": "auto"})
    assert response.headers["Location"] == f"/jobs/{response.json()['id']}"
    job = wait_for_job(response)
    assert (job["progress"], job["result"]["version"], job["model"]) == (1, 1, "default")
    assert get_item_ids(api, "default") == [item for _, item in pairs]


def test_get_model_returns_live_version(api, wait_for_job):
    post_pairs(api, ("u", "a"), ("u", "b"), ("v", "a"))
    wait_for_job(api.put("/models/m", json={**ITEM_KNN, "k": 3}))
    info = get_model(api)
    assert (info["version"], info["config"]["k"], info["last_error"]) == (1, 3, None)
    assert info["data_through"].startswith("2023-11-14T22:13:22")
    assert info["summary"]
    assert [(v["version"], v["live"], v["events"]) for v in info["versions"]] == [(1, True, 3)]
    assert get_item_ids(api, user_id="v") == ["b"]


def test_invalid_name_or_config_returns_422_and_enqueues_nothing(api):
    assert api.put("/models/a.b", json=POPULAR).status_code == 422
    response = api.put("/models/m", json={**ITEM_KNN, "kk": 3})
    assert response.status_code == 422
    assert [error["loc"][-1] for error in response.json()["detail"]] == ["kk"]
    assert api.get("/jobs").json()["jobs"] == []
    assert api.get("/models/m").status_code == 404


def test_consecutive_puts_promote_in_order_and_prune_old_versions(api, wait_for_job, run_model_sql):
    post_pairs(api, ("u", "a"), ("u", "b"), ("u", "c"), ("v", "a"))
    jobs = [api.put("/models/m", json={**ITEM_KNN, "k": k}) for k in range(1, 6)]
    assert [wait_for_job(job)["result"]["version"] for job in jobs] == [1, 2, 3, 4, 5]
    assert get_model(api)["config"]["k"] == 5
    assert [version["version"] for version in get_model(api)["versions"]] == [5, 4, 3]
    manifests = "".join(
        row[0]
        for row in run_model_sql("SELECT manifest FROM model_versions WHERE {dataset_filter}")
    )
    digests = run_model_sql("SELECT digest FROM model_arrays WHERE {dataset_filter}")
    referenced = set(re.findall("[0-9a-f]{64}", manifests))
    empty_array_digest = hashlib.sha256().hexdigest()  # an empty array has no rows
    assert {digest for (digest,) in digests} == referenced - {empty_array_digest}
    assert api.delete("/models/m").status_code == 204
    assert api.get("/recommendations?model=m").status_code == 404
    assert run_model_sql("SELECT 1 FROM model_arrays WHERE {dataset_filter}") == []


def test_automatic_rebuild_includes_events_added_during_builds(api):
    enable_immediate_rebuilds(api)
    for number in range(12):
        post_pairs(api, (f"u{number}", f"i{number}"))
        if number % 4 == 0:
            wait_until(lambda: api.get("/jobs?kind=rebuild").json()["jobs"])
    wait_until(
        lambda: (
            len(get_item_ids(api, "default", n=20)) == 12 and get_model(api, "default")["version"]
        )
    )
    wait_until(lambda: get_model(api, "default")["versions"][0]["events"] == 12)


def test_popularity_is_refreshed_during_rebuild_cooldown(api, wait_for_job, run_model_sql):
    post_pairs(api, *[(f"u{number}", item) for number in range(10) for item in "ab"])
    wait_for_job(api.put("/models/m", json=ITEM_KNN))
    run_model_sql(
        """UPDATE model_versions SET rest_until = now() + '1 hour',
           created_at = now() - interval '1 minute' WHERE {dataset_filter}"""
    )
    post_pairs(api, ("w", "new"), ("w", "a"), start=START + 100)
    enable_immediate_rebuilds(api)
    wait_until(lambda: "new" in get_item_ids(api))
    assert [(v["kind"], v["events"]) for v in get_model(api)["versions"]] == [("popularity", 22)]
    assert get_response(api, user_id="w")["items"][0]["item_id"] == "b"

    # Growth over 1.5x ends the cooldown.
    post_pairs(api, *[(f"x{number}", "c") for number in range(20)])
    wait_until(lambda: get_model(api)["versions"][0]["kind"] == "full")


@pytest.fixture
def prune_change_rows(api, server_database_url):
    """Ages the dataset's change rows past their retention, and runs the pruning task."""

    async def run_pruning_task():
        async with (
            open_database(server_database_url) as database,
            database.engine.begin() as connection,
        ):
            await prune_changes(connection)

    def prune():
        statement = """UPDATE dataset_changes SET created_at = created_at - interval '1 day'
                       WHERE dataset_id = (SELECT id FROM datasets WHERE name = $1)"""
        run_sql(server_database_url, statement, api.dataset)
        asyncio.run(run_pruning_task())

    return prune


@pytest.fixture
def model_behind_pruned_change(api, wait_for_job, run_model_sql, prune_change_rows):
    """Model `m`, in its rebuild cooldown, lacks two events. The first one's change is pruned."""
    post_pairs(api, *[(f"u{number}", item) for number in range(10) for item in "ab"])
    wait_for_job(api.put("/models/m", json=POPULAR))
    run_model_sql(
        """UPDATE model_versions SET rest_until = now() + '1 hour',
           created_at = now() - interval '2 days' WHERE {dataset_filter}"""
    )
    post_pairs(api, ("w", "pruned"))
    post_pairs(api, ("w", "retained"))
    prune_change_rows()


def test_model_behind_pruned_change_is_rebuilt_during_cooldown(api, model_behind_pruned_change):
    enable_immediate_rebuilds(api)
    wait_until(lambda: get_response(api)["version"] > 1, seconds=60)
    assert get_model(api)["versions"][0]["events"] == 22
    assert set(get_item_ids(api)) == {"a", "b", "pruned", "retained"}


def test_refresh_enqueued_before_pruning_is_skipped(
    api, wait_for_job, run_model_sql, model_behind_pruned_change
):
    [(job_id,)] = run_model_sql(
        """INSERT INTO jobs (dataset_id, kind, params)
           SELECT dataset_id, 'refresh', json_build_object('model', name, 'model_id', model_id)
           FROM model_versions JOIN models ON models.id = model_id WHERE {dataset_filter}
           RETURNING id"""
    )
    result = wait_for_job(api.get(f"/jobs/{job_id}").json())["result"]
    assert result.keys() == {"model", "skipped"}
    assert get_model(api)["version"] == 1


def test_rebuild_reuses_weights_and_put_retrains(api, wait_for_job, run_model_sql):
    post_pairs(api, *[(f"u{number}", item) for number in range(10) for item in "ab"])
    wait_for_job(api.put("/models/default", json={"algorithm": "auto"}))
    run_model_sql(
        "UPDATE model_versions SET rest_until = now(), relearn_at = now() + '1 day' "
        "WHERE {dataset_filter}"
    )
    post_pairs(api, ("w", "a"))
    enable_immediate_rebuilds(api)
    # Not version 2: a refresh is promoted first if the rebuild is slow.
    [rebuild] = wait_until(lambda: api.get("/jobs?kind=rebuild").json()["jobs"])
    assert wait_for_job(rebuild)["result"]["kind"] == "tables"
    job = wait_for_job(api.put("/models/default", json={"algorithm": "auto"}))
    assert job["result"]["kind"] == "full"


def test_rollback_pins_previous_config_until_next_put(api, wait_for_job):
    post_pairs(api, ("u", "a"), ("u", "b"))
    assert api.post("/models/default/rollback").status_code == 409
    wait_for_job(api.put("/models/m", json=POPULAR))
    wait_for_job(api.put("/models/m", json=ITEM_KNN))
    post_pairs(api, ("v", "a"))
    enable_immediate_rebuilds(api)
    wait_until(lambda: get_model(api)["version"] == 3)

    info = api.post("/models/m/rollback").raise_for_status().json()
    assert (info["version"], info["pinned"], info["config"]["algorithm"]) == (1, True, "popular")
    assert get_response(api)["version"] == 1
    post_pairs(api, ("v", "c"))
    wait_until(lambda: [v for v in get_model(api, "default")["versions"] if v["events"] == 4])
    assert (get_response(api)["version"], "c" in get_item_ids(api)) == (1, False)

    assert api.post("/models/m/rollback?version=9").status_code == 404
    assert api.post("/models/m/rollback?version=2").json()["version"] == 2
    wait_for_job(api.put("/models/m", json=ITEM_KNN))
    assert (get_model(api)["version"], get_model(api)["pinned"]) == (4, False)
    assert get_model(api)["rollback_to"] == 1


def post_clustered_events(api, users, seed):
    """Gives each user 4 items from one of 20 clusters, so that k-NN outperforms popularity."""
    rng = random.Random(seed)
    events = [
        {
            "user_id": f"u{user}",
            "item_id": f"i{user % 20}-{item}",
            "timestamp": START + 10 * user + index,
        }
        for user in users
        for index, item in enumerate(rng.sample(range(6), 4))
    ]
    api.post("/interactions", json=events).raise_for_status()


def test_gate_rejects_worse_config_and_live_version_keeps_serving(api, wait_for_job):
    post_clustered_events(api, range(600), seed=0)
    wait_for_job(api.put("/models/m?gate=true", json=ITEM_KNN))
    job = wait_for_job(api.put("/models/m", json=POPULAR), "failed")
    assert job["error"].startswith("The promotion gate rejected")
    assert job["attempts"] == 1
    info = get_model(api)
    assert (info["version"], info["config"]["algorithm"]) == (1, "item_knn")
    assert (info["last_error"], get_response(api)["version"]) == (job["error"], 1)

    wait_for_job(api.put("/models/m?gate=false", json=POPULAR))
    assert get_model(api)["last_error"] is None
    gate = wait_for_job(api.put("/models/m?gate=true", json=ITEM_KNN))["result"]["gate"]
    assert gate["new"] > gate["live"]


def test_gate_does_not_leak_targets_into_either_model(api, wait_for_job):
    post_clustered_events(api, range(600), seed=0)
    burst = [
        {"user_id": f"z{n}", "item_id": "trending", "timestamp": START + 10**5} for n in range(260)
    ]
    api.post("/interactions", json=burst).raise_for_status()
    wait_for_job(api.put("/models/m", json=POPULAR))
    assert get_item_ids(api)[0] == "trending"
    for config in (POPULAR, ITEM_KNN):
        gate = wait_for_job(api.put("/models/m?gate=true", json=config))["result"]["gate"]
        assert gate["cases"] >= 260
        assert max(gate["live"], gate["new"]) < 0.02


def test_failed_rebuild_sets_last_error_and_backs_off(api, wait_for_job):
    post_clustered_events(api, range(600), seed=0)
    # The default model's rebuilds show that the scheduler ran. They must finish within the backoff.
    wait_for_job(api.put("/models/default", json=POPULAR))
    wait_for_job(api.put("/models/m?gate=true", json={**ITEM_KNN, "k": 3}))
    item_ids = [f"i{group}-{item}" for group in range(20) for item in range(6)]
    spam = [(f"bot{bot}", item) for bot in range(50) for item in item_ids[bot % 6 :: 6]]
    post_pairs(api, *spam * 3, start=START - 10_000)
    enable_immediate_rebuilds(api)
    assert "promotion gate rejected" in wait_until(lambda: get_model(api)["last_error"])
    post_pairs(api, ("v", "c"))
    wait_until(lambda: [v for v in get_model(api, "default")["versions"] if v["events"] == 5401])
    builds = [job for job in api.get("/jobs?kind=rebuild").json()["jobs"] if job["model"] == "m"]
    assert ([job["status"] for job in builds], get_model(api)["version"]) == (["failed"], 1)


def test_erasure_purges_pinned_and_earlier_versions(api, wait_for_job, run_model_sql):
    post_pairs(api, ("secret-user", "a"), ("secret-user", "secret-item"), ("u", "a"), ("u", "b"))
    for config in (POPULAR, ITEM_KNN, {"algorithm": "user_knn"}):
        wait_for_job(api.put("/models/m", json=config))
    post_pairs(api, ("v", "later"))
    wait_for_job(api.put("/models/m", json=POPULAR))
    api.post("/models/m/rollback").raise_for_status()
    find_erased_ids = """
        SELECT 1 FROM model_arrays
        WHERE {dataset_filter} AND position('secret'::bytea IN data) > 0"""
    assert run_model_sql(find_erased_ids)

    wait_for_job(api.delete("/users?user_id=secret-user"))
    assert run_model_sql(find_erased_ids) == []
    info = get_model(api)
    assert (info["version"], info["pinned"], info["rollback_to"]) == (3, True, 2)
    assert get_item_ids(api) == ["a", "b"]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_first_import_gets_a_preliminary_version_and_then_a_full_one(
    new_api, wait_for_job, server_database_url, is_cancelled
):
    api, columns = new_api(rebuild_after_seconds=60), generate_genre_columns(users=2_700)
    rows = zip(columns["user_ids"], columns["item_ids"], columns["timestamps"], strict=True)
    content = "user_id,item_id,timestamp\n" + "".join(f"{u},{i},{t}\n" for u, i, t in rows)
    wait_for_job(api.post("/imports", content=content))
    [job] = wait_until(
        lambda: [job for job in api.get("/jobs").json()["jobs"] if job["kind"] == "rebuild"]
    )
    if is_cancelled:
        wait_until(lambda: api.get("/models/default").json()["versions"])
        assert api.post(f"/jobs/{job['id']}/cancel").json()["status"] == "cancelled"
        end_backoff = """UPDATE models SET retry_at = NULL
            WHERE dataset_id = (SELECT id FROM datasets WHERE name = $1)"""
        run_sql(server_database_url, end_backoff, api.dataset)
        api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": 0}).raise_for_status()
        wait_until(lambda: len(api.get("/models/default").json()["versions"]) == 2)
    else:
        wait_for_job(job)
    full = api.get("/models/default").json()
    assert [version["version"] for version in full["versions"]] == [2, 1]
    preliminary = api.post("/models/default/rollback", params={"version": 1}).json()
    case_counts = [model["summary"]["validation"]["cases"] for model in (preliminary, full)]
    assert 0 < 2 * case_counts[0] < case_counts[1]
