"""Corrupt files in the model cache are detected and downloaded again, by the API and by jobs."""

import asyncio
import hashlib
import os
import shutil
import time
from functools import partial

import numpy as np
import pytest
from fastapi.testclient import TestClient

from ctxrec_service.app import create_app
from ctxrec_service.settings import Settings
from tests.service.shop import get_json, get_recommendations, seed_dataset
from tests.support.polling import wait_until
from tests.support.processes import run_sql

CONFIG = {"algorithm": "item_knn", "k": 100}
CORRUPTIONS = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "random": lambda path: path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size)),
    "last byte": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    "truncated": lambda path: os.truncate(path, 100),
    "empty": lambda path: os.truncate(path, 0),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def api(new_api, wait_for_job):
    """A dataset whose default model has arrays that are large enough to be mapped."""
    api, generator = new_api(), np.random.default_rng(1)
    events = [
        {"user_id": user, "item_id": item, "timestamp": 1_700_000_000 + index}
        for index, (user, item) in enumerate(generator.integers((60, 900), size=(4000, 2)).tolist())
    ]
    api.post("/interactions", json=events).raise_for_status()
    wait_for_job(api.put("/models/default", json=CONFIG))
    return api


def get_rankings(client, dataset):
    requests = [{"user_id": user, "at": "2024-01-01"} for user in range(20)]
    response = client.post(f"/recommendations/batch?dataset={dataset}", json=requests)
    return [result["items"] for result in response.raise_for_status().json()]


def is_intact(path):
    return path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == path.name


def test_api_replaces_corrupt_files_at_startup_and_while_serving(
    api, server_database_url, tmp_path
):
    def start_api(data_directory):
        settings = Settings(database_url=server_database_url, data_dir=data_directory)
        return TestClient(create_app(settings), base_url="http://localhost")

    expected = get_rankings(api, api.dataset)
    with start_api(tmp_path / "first") as client:
        assert get_rankings(client, api.dataset) == expected
        files = list(tmp_path.glob("first/cache/models/*"))
        assert len(files) >= 2
        for name, corrupt in CORRUPTIONS.items():
            for path in files:
                corrupt(path)
            time.sleep(0.06)  # the documented detection interval
            assert get_rankings(client, api.dataset) == expected, name
            assert name == "deleted" or all(map(is_intact, files)), name
            if name == "zeroed":
                shutil.copytree(tmp_path / "first", tmp_path / "second")

    files = list(tmp_path.glob("second/cache/models/*"))
    for path in files:
        CORRUPTIONS["random"](path)
    with start_api(tmp_path / "second") as client:
        assert get_rankings(client, api.dataset) == expected
    assert all(map(is_intact, files))


def test_refresh_does_not_store_corrupt_arrays(api, server, server_database_url):
    def get_digests():
        [(digests,)] = run_sql(
            server_database_url,
            """SELECT array_agg(entry->>'digest') FROM datasets
               JOIN models ON dataset_id = datasets.id JOIN model_versions v ON v.id = live_id,
               json_each(manifest->'arrays') AS arrays(key, entry)
               WHERE datasets.name = $1 AND (entry->>'bytes')::int >= 2^17""",
            api.dataset,
        )
        return set(digests)

    get_rankings(api, api.dataset)
    digests, arguments = get_digests(), server.process.args
    files = [arguments[arguments.index("--data-dir") + 1] / "cache/models" / d for d in digests]
    for path in files:
        path.unlink()  # the API's mappings stay intact, so only the job reads the corrupt files
    size_query = "SELECT sum(length(data))::int FROM model_arrays WHERE digest = $1"
    for path in files:
        path.write_bytes(bytes(run_sql(server_database_url, size_query, path.name)[0][0]))
    insert_refresh_job = """INSERT INTO jobs (dataset_id, kind, params)
                 SELECT dataset_id, 'refresh',
                        json_build_object('model', 'default', 'model_id', m.id)
                 FROM models m JOIN datasets d ON d.id = dataset_id WHERE d.name = $1"""
    run_sql(server_database_url, insert_refresh_job, api.dataset)
    wait_until(lambda: api.get("/models/default").json()["version"] == 2)
    assert get_digests() == digests
    assert all(map(is_intact, files))


async def refresh_and_wait(recommender):
    """Waits for the background refresh, since a request would prepare the model itself."""
    await recommender.refresh_caches()
    await asyncio.gather(*(t for t in asyncio.all_tasks() if "refresh_entry" in repr(t.get_coro())))


def test_background_refresh_builds_the_tables_that_requests_used(
    new_api, wait_for_job, server_database_url, tmp_path
):
    api = seed_dataset(new_api(), wait_for_job)
    app = create_app(Settings(database_url=server_database_url, data_dir=tmp_path))
    with TestClient(app, base_url="http://localhost") as client:
        client.params = {"dataset": api.dataset}
        recommender = app.state.recommender
        get_model = partial(client.portal.call, recommender.get_serving_model, api.dataset)
        get_recommendations(client, user_id="camper-1", diversity=0.5)
        get_json(client.post("/similar", json={"item_ids": ["mat"], "scenario": "bought_together"}))
        previous = get_model("default")
        wait_for_job(api.put("/models/default", json=CONFIG))
        client.portal.call(refresh_and_wait, recommender)
        assert (current := get_model("default")).version_number == 2
        assert len(current.built_tables) == 2
        assert current.built_tables == previous.built_tables
