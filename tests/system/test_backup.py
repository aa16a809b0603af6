"""Backup and restore with pg_dump and pg_restore."""

import subprocess

from fastapi.testclient import TestClient

from ctxrec.synthetic.shop import generate_shop
from ctxrec_service.app import create_app
from ctxrec_service.db.migrate import migrate
from ctxrec_service.settings import Settings
from tests.support.processes import run_sql


def test_restored_dump_serves_same_responses_and_accepts_writes(
    api, wait_for_job, postgres, server_database_url, tmp_path
):
    shop = generate_shop(50)
    api.put("/items", json=shop.items).raise_for_status()
    api.post("/interactions", json=shop.events).raise_for_status()
    job = wait_for_job(api.put("/models/default", json={"algorithm": "item_knn"}))

    dump = tmp_path / "ctxrec.dump"
    run_sql(postgres.url, "CREATE DATABASE restored")
    restored_url = postgres.url.replace("/postgres?", "/restored?")
    for program, *options in (
        ["pg_dump", "--format=custom", "--file", dump, server_database_url],
        ["pg_restore", "--no-owner", "--single-transaction", "--dbname", restored_url, dump],
    ):
        subprocess.run([postgres.binaries / program, *options], check=True)
    migrate(restored_url)

    app = create_app(Settings(database_url=restored_url, data_dir=tmp_path))
    with TestClient(app, base_url="http://localhost") as restored:
        dataset_query = f"dataset={api.dataset}"
        for path, field in {
            f"/recommendations?user_id=u7&at=2099-01-01&{dataset_query}": "items",
            f"/interactions?limit=10000&{dataset_query}": "events",
            f"/items?{dataset_query}": "items",
            f"/models/default?{dataset_query}": "versions",
            f"/jobs/{job['id']}": "result",
        }.items():
            assert restored.get(path).json()[field] == api.get(path).json()[field] != []

        events = [shop.events[0], {"user_id": "u7", "item_id": "new"}]
        response = restored.post(f"/interactions?{dataset_query}", json=events)
        assert response.json() == {"accepted": 1, "duplicates": 1}
        stats = restored.get(f"/datasets/{api.dataset}").json()["stats"]
        assert stats["events"] == len(shop.events) + 1
