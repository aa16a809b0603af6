"""Job routes, and the pruning of old jobs and cached arrays."""

import asyncio

import numpy as np
import pytest

from ctxrec.data.interactions import Interactions
from ctxrec.fitting import fit
from ctxrec_service import tasks  # noqa: F401 (registers the job types)
from ctxrec_service.db.database import open_database
from ctxrec_service.jobs.files import has_file, read_file, write_file
from ctxrec_service.jobs.queue import enqueue_job, prune_jobs
from ctxrec_service.models.artifact_cache import load_version, prune_cache_periodically
from tests.support.processes import run_sql

POPULAR = {"algorithm": "popular"}


def test_list_jobs_paginates_newest_first_and_filters(api, new_api, wait_for_job):
    job_ids = [
        wait_for_job(api.put(f"/models/m{number}", json=POPULAR))["id"] for number in range(3)
    ]
    first_page = api.get("/jobs?limit=2&kind=build&status=succeeded").json()
    second_page = api.get("/jobs", params={"limit": 2, "cursor": first_page["next_cursor"]}).json()
    assert [job["id"] for job in first_page["jobs"] + second_page["jobs"]] == job_ids[::-1]
    assert second_page["next_cursor"] is None
    assert api.get("/jobs?status=failed").json()["jobs"] == []
    assert new_api().get("/jobs").json()["jobs"] == []
    assert api.post(f"/jobs/{job_ids[0]}/cancel").json()["status"] == "succeeded"


@pytest.mark.parametrize("job_id", ["0", "-1", "abc", "9" * 30, "²"])
def test_unknown_job_returns_404(api, job_id):
    assert api.get(f"/jobs/{job_id}").status_code == 404
    assert api.post(f"/jobs/{job_id}/cancel").status_code == 404


def test_prune_jobs_deletes_expired_jobs_and_their_files(database_url):
    async def run():
        async with open_database(database_url) as database:
            async with database.engine.begin() as connection:
                job_ids = [
                    int((await enqueue_job(connection, "build", 1, {})).id) for _ in range(3)
                ]
                for job_id in job_ids:
                    await write_file(connection, job_id, "f", [b"ab", b"c"])
            assert [chunk async for chunk in read_file(database, job_ids[0], "f")] == [b"ab", b"c"]
            for job_id, days in [(job_ids[0], 8), (job_ids[1], 6)]:
                statement = (
                    "UPDATE jobs SET finished_at = now() - make_interval(days => $2) WHERE id = $1"
                )
                await database.pool.execute(statement, job_id, days)
            async with database.engine.begin() as connection:
                await prune_jobs(connection)
                return [await has_file(connection, job_id, "f") for job_id in job_ids]

    assert asyncio.run(run()) == [False, True, True]


def test_disk_cache_loads_large_version_repairs_corruption_and_is_pruned(
    api, wait_for_job, server_database_url, tmp_path
):
    rng = np.random.default_rng(0)
    users, items = (rng.integers(size, size=9_000).astype(str).tolist() for size in (100, 3_000))
    times = list(range(1_700_000_000, 1_700_009_000))
    events = zip(users, items, times, strict=True)
    body = [{"user_id": user, "item_id": item, "timestamp": time} for user, item, time in events]
    api.post("/interactions", json=body).raise_for_status()
    config = {"algorithm": "item_knn", "k": 150}
    wait_for_job(api.put("/models/large", json=config))
    _, expected = fit(config, Interactions.from_arrays(users, items, times)).to_arrays()
    [(version_id,)] = run_sql(
        server_database_url, "SELECT live_id FROM models WHERE name = 'large'"
    )

    def list_cache_files():
        return list(tmp_path.glob("models/*"))

    async def check_load(database):
        _, arrays = (await load_version(database, tmp_path, version_id)).model.to_arrays()
        np.testing.assert_equal(arrays, expected)

    async def run():
        async with open_database(server_database_url) as database:
            await asyncio.gather(check_load(database), check_load(database))
            assert max(file.stat().st_size for file in list_cache_files()) > 2**20
            list_cache_files()[0].write_bytes(b"truncated")
            await check_load(database)

            api.delete("/models/large").raise_for_status()
            assert await load_version(database, tmp_path, version_id) is None
            pruning_task = asyncio.create_task(prune_cache_periodically(database, tmp_path))
            async with asyncio.timeout(60):
                while list_cache_files():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            pruning_task.cancel()

    asyncio.run(run())
